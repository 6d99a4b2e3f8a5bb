"""The files in deploy/, against Ray's schema and this package's own settings and command line."""

import re
import shlex
import tomllib
from pathlib import Path

import pytest
import typer
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from ray.serve.schema import ServeDeploySchema

from pissa_serve.clients.cli import build_app
from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.cluster import cluster_settings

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


def pins(path):
    lines = [line.partition("#")[0].strip() for line in path.read_text().splitlines()]
    return dict(line.split("==") for line in lines if line)


def test_the_dockerfile_installs_nothing_unpinned():
    text = (DEPLOY / "Dockerfile").read_text()
    images = set(re.findall(r"^FROM (\S+)", text, re.MULTILINE)) - {"${GPU_BASE}"}
    assert images and all(re.fullmatch(r"python:\d+\.\d+\.\d+-slim-\w+", image) for image in images)
    installs = re.findall(r"pip install .*", text)
    assert installs and all("--constraint" in install for install in installs)
    assert "!deploy/constraints.txt" in (DEPLOY / "Dockerfile.dockerignore").read_text().split()


def test_the_pins_suit_the_package_and_the_other_files():
    pinned = pins(DEPLOY / "constraints.txt")
    project = tomllib.loads((DEPLOY.parent / "pyproject.toml").read_text())
    extras = project["project"]["optional-dependencies"]
    needed = project["build-system"]["requires"] + project["project"]["dependencies"]
    for requirement in map(Requirement, needed + extras["server"] + extras["postgres"]):
        if requirement.name != "pissa-serve":
            assert pinned[canonicalize_name(requirement.name)] in requirement.specifier, requirement
    assert pinned["torch"] == pins(DEPLOY.parent / "scripts/constraints.txt")["torch"]
    for name in ("kuberay/service.yaml", "kuberay/init-job.yaml"):
        assert re.findall(r"rayVersion: (\S+)", (DEPLOY / name).read_text()) == [pinned["ray"]]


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
