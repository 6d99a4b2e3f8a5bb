"""The files in deploy/, against Ray's schema and this package's own settings and command line."""

import shlex
from pathlib import Path

import pytest
import typer
import yaml
from ray.serve.schema import ServeDeploySchema

from pissa_serve.clients.cli import build_app
from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.service.cluster import cluster_settings
from pissa_serve.service.settings import Settings

DEPLOY = Path(__file__).parents[2] / "deploy"
SECRETS = {"api_key": "tml-x", "database_url": "postgresql://pissa@127.0.0.1/pissa"}


def first_document(name):
    return next(yaml.safe_load_all((DEPLOY / name).read_text()))


def parsed(words):
    return typer.main.get_command(build_app()).commands[words[1]].make_context(words[1], words[2:]).params


def test_the_serve_configs_are_valid():
    inner = first_document("kuberay/service.yaml")["spec"]["serveConfigV2"]
    for config in (first_document("serve.yaml"), yaml.safe_load(inner)):
        [application] = ServeDeploySchema.model_validate(config).applications
        assert application.import_path == "pissa_serve.service.cluster:application"
        assert len(cluster_settings(application.args | SECRETS).pools) == 1


def test_the_commands_and_variables_exist():
    assert parsed(shlex.split(first_document("kuberay/init-job.yaml")["spec"]["entrypoint"]))["ep"] == 8
    service = first_document("compose.yaml")["services"]["pissa"]
    assert parsed(service["command"])["host"] == "0.0.0.0"
    names = {name.removeprefix("PISSA_").lower() for name in service["environment"] if name.startswith("PISSA_")}
    assert names and names <= Settings.model_fields.keys()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"store": None}, "needs store"),
        ({"api_key": None}, "PISSA_API_KEY"),
        ({"database_url": "sqlite:////tmp/x.db"}, "PostgreSQL"),
        ({"port": 80}, "http_options"),
        ({"drain_seconds": 1}, "only to `pissa serve`"),
        ({"stroe": "x"}, "stroe"),
    ],
)
def test_what_a_serve_config_cannot_honour_is_refused(change, named):
    with pytest.raises(InvalidRequestError, match=named):
        cluster_settings(SECRETS | {"store": "s3://pissa/store"} | change)
