"""The released import paths, with their signatures and members."""

import ast
import dataclasses
import dis
import inspect
import pkgutil
from importlib import import_module

from pydantic import BaseModel

from pissa_serve.clients import schemas
from pissa_serve.clients.errors import PissaError
from pissa_serve.clients.schemas.base import Answer
from tests.released.fields import field_facts

MODULES = ["clients", "clients.errors", "actors.svd"]
FUNCTIONS = ["actors.pissa.plan:plan_job", "actors.pissa.distributed:run_distributed", "service.cluster:application"]


def python_names(with_imports):
    modules = MODULES + [f"clients.schemas.{module.name}" for module in pkgutil.iter_modules(schemas.__path__)]
    paths = [f"{module}:{name}" for module in modules for name in _public_names(module, with_imports)]
    things = {}
    for path in paths + FUNCTIONS:
        value = pkgutil.resolve_name(f"pissa_serve.{path}")
        if inspect.isclass(value) and _is_ours(value):
            things |= _class(path, value)
        else:
            things[path] = _parameters(value) if inspect.isfunction(value) else []
    return things


def _public_names(name, with_imports):
    module = import_module(f"pissa_serve.{name}")
    if hasattr(module, "__all__"):
        return module.__all__
    imports = [node for node in ast.parse(inspect.getsource(module)).body if hasattr(node, "names")]
    imported = set() if with_imports else {alias.asname or alias.name for node in imports for alias in node.names}
    return [name for name in vars(module) if not name.startswith("_") and name not in imported]


def _is_ours(kind):
    return kind.__module__.startswith("pissa_serve.")


def _class(path, kind):
    """The class, and each public method and property that it defines or inherits from this package."""
    members = {name: member for base in filter(_is_ours, kind.__mro__[::-1]) for name, member in vars(base).items()}
    if issubclass(kind, BaseModel):
        facts = list(field_facts(kind, is_input=not issubclass(kind, Answer)))
    elif issubclass(kind, PissaError):
        facts = [f"code = {kind.code}", f"status = {kind.status}", *(f"is a {base.__name__}" for base in kind.__mro__)]
    else:
        facts = _attributes(kind)
        if dataclasses.is_dataclass(kind) or kind.__name__.endswith("Client"):  # users never construct a handle
            facts += _parameters(kind.__init__, bound=True)
    things = {path: facts}
    for name, member in members.items():
        is_public = not name.startswith(("_", "model_")) or name.endswith(("enter__", "exit__", "await__"))
        if is_public:
            function = getattr(member, "_flow", None) or getattr(member, "__func__", member)
            bound = not isinstance(member, staticmethod)
            things[f"{path}.{name}"] = _parameters(function, bound) if inspect.isfunction(function) else []
    return things


def _attributes(kind):
    if dataclasses.is_dataclass(kind):
        return [f"attribute {field.name}" for field in dataclasses.fields(kind)]
    steps = [step for base in filter(_is_ours, kind.__mro__) for step in dis.get_instructions(base.__init__)]
    return [f"attribute {step.argval}" for step in steps if step.opname == "STORE_ATTR" and step.argval[0] != "_"]


def _parameters(function, bound=False):
    facts = []
    for position, parameter in enumerate(list(inspect.signature(function).parameters.values())[bound:]):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            facts.append(parameter.kind.description)
            continue
        if parameter.kind != parameter.POSITIONAL_ONLY:
            facts.append(parameter.name)
        if parameter.kind != parameter.KEYWORD_ONLY:
            facts.append(f"{parameter.name} at {position}")
        if parameter.default is parameter.empty:
            facts.append(f"needs {parameter.name}")
    return facts
