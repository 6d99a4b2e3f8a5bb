"""The command line, the HTTP routes and the server's settings."""

import tempfile
from unittest import mock

import typer
from fastapi.routing import iter_route_contexts

from pissa_serve.clients import cli
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.http import app as api
from tests.released.fields import field_facts


def commands(command=None, words="pissa"):
    command = command or typer.main.get_command(cli.build_app())
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    facts = []
    for parameter in command.params:
        if parameter in arguments:
            names = [f"argument {arguments.index(parameter)}"]
        else:
            names = parameter.opts + parameter.secondary_opts
            facts += [f"{names[0]} takes {'no' if parameter.is_flag else 'a'} value"]
        facts += names
        facts += [f"{names[0]} from {parameter.envvar}"] if parameter.envvar else []
        facts += [f"needs {names[0]}"] if parameter.required else []
    things = {words: facts}
    for name, inner in getattr(command, "commands", {}).items():
        things |= commands(inner, f"{words} {name}")
    return things


def routes():
    """The console's scripts and styles are its own affair."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.multiple(api, Planner=mock.DEFAULT, RayJobs=mock.DEFAULT),  # the parts that call Ray when made
        mock.patch("ray.init", side_effect=AssertionError("Listing the routes must not start Ray.")),
    ):
        app = api.build_app(Settings(api_key="tml-unused", data_dir=folder))
    return {
        f"{method} {route.path}": _route_facts(route)
        for route in iter_route_contexts(app.routes)
        for method in route.methods
        if not route.path.startswith("/console/")
    }


def _route_facts(route):
    if not hasattr(route, "dependant"):  # FastAPI's own pages
        return []
    facts = [f"status {route.status_code or 200}", *_parameter_facts(route.dependant)]
    if route.response_model:
        facts += field_facts(route.response_model, "answer", is_input=False)
    return facts


def _parameter_facts(dependant):
    named = [(f"query {field.alias}", field) for field in dependant.query_params]
    named += [(f"header {field.alias}", field) for field in dependant.header_params]
    named += [("body", field) for field in dependant.body_params]
    for name, field in named:
        yield name
        yield from field_facts(field.field_info.annotation, name)
        if field.field_info.is_required():
            yield f"needs {name}"
    for inner in dependant.dependencies:
        yield from _parameter_facts(inner)


def settings():
    return {"settings": [f"variables begin with {Settings.model_config['env_prefix']}", *field_facts(Settings)]}
