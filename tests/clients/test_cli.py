import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from pissa_serve.clients.cli import build_app, init
from pissa_serve.clients.cli.recipe import build_request, parse_layers
from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.clients.schemas.init import InitRequest
from tests.pissa_server import Command, environment
from tests.ray_cluster import eventually
from tests.tiny_models import tiny_model

RECIPE = 'model = "org/modèle"\nrank = 8\nrslora = true\ntargets = ["q_proj"]\nadapter_dtype = "bfloat16"\n'
LIGHT_INSTALL = """
import sys
for name in "torch ray megatron transformers boto3 numpy fastapi sqlalchemy alembic pydantic_settings psutil".split():
    sys.modules[name] = None
from pissa_serve.clients.cli import main
main()
"""


@pytest.fixture
def parsed(monkeypatch):
    """The request that `pissa init` builds from a command line."""

    def parse(line):
        requests = []
        monkeypatch.setattr(init, "_run_offline", lambda request, *_: requests.append(request))
        CliRunner().invoke(build_app(), ["init", *line.split()], catch_exceptions=False)
        return requests[0]

    return parse


@pytest.mark.parametrize(
    "line",
    [
        "org/m --targets q_proj v_proj --layers 0-2 5 --rank 2",
        "org/m --targets q_proj,v_proj --layers 0-2,5 --rank 2",
        "org/m --targets q_proj, v_proj --layers 5, 0-2 --rank 2",
        "--targets q_proj --layers 0-2 --targets=v_proj --layers=5 -r 2 org/m",
        "-r 2 --layers=0-2 5 --targets q_proj v_proj org/m",
    ],
)
def test_lists_may_be_written_in_any_usual_way(parsed, line):
    assert parsed(line) == InitRequest(model="org/m", rank=2, targets=("q_proj", "v_proj"), layers=(0, 1, 2, 5))


def test_every_field_has_a_flag(parsed):
    fields = {"revision": "v1", "output": "o", "dtype": "float16", "adapter_dtype": "bfloat16", "seed": 7, "rank": 3}
    fields |= {
        "expert_format": "fused",
        "expert_rank": 2,
        "alpha": 1.5,
        "tp": 2,
        "pp": 3,
        "ep": 4,
        "etp": 5,
        "ranks": 6,
    }
    fields |= {"init": "pissa", "expert_sharing": "outer", "quantize": "nf4", "quantize_iterations": 8}
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in fields.items())
    request = parsed(f"m {flags} --rslora --no-verify --targets a --exclude-targets b c.*.d --layers 1")
    lists = {"targets": ("a",), "exclude_targets": ("b", "c.*.d"), "layers": (1,)}
    assert request == InitRequest(model="m", rslora=True, verify=False, **lists, **fields)
    assert request.model_fields_set == set(InitRequest.model_fields)


def test_flags_and_the_model_override_a_recipe(parsed, tmp_path):
    (tmp_path / "r.toml").write_text(RECIPE)
    request = parsed(f"other --config {tmp_path}/r.toml --no-rslora --targets v_proj")
    assert request == InitRequest(model="other", rank=8, rslora=False, targets=("v_proj",), adapter_dtype="bfloat16")


@pytest.mark.parametrize(
    "data",
    [
        RECIPE.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        RECIPE.encode("utf-16"),
        RECIPE.replace("adapter_dtype", "Adapter-Dtype").replace("bfloat16", "BFloat16").encode(),
        RECIPE.replace('["q_proj"]', '"q_proj"').encode(),
    ],
)
def test_a_recipe_works_as_people_save_it(tmp_path, data):
    (tmp_path / "r.toml").write_bytes(data)
    expected = InitRequest(model="org/modèle", rank=8, rslora=True, targets=("q_proj",), adapter_dtype="bfloat16")
    assert build_request(tmp_path / "r.toml", {}) == expected


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (RECIPE + "rnak = 1", "rnak is not a known setting"),
        (RECIPE + "RANK = 1", "rank twice"),
        (RECIPE + "alpha = ", "line 6|end of document"),
        (RECIPE + "layers = '3-1'", "3-1"),
        (RECIPE + "layers = '0-999999999'", "more than 4096"),
        (RECIPE + "layers = []", "layers"),
        (RECIPE + "x = " + "[" * 100_000, "not valid TOML"),
        (RECIPE + "#" * 2**20, "1 MiB"),
        ("model = 'm'", "rank is required"),
        ("", "MODEL"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_bad_recipe_is_refused_by_name(tmp_path, text, named):
    (tmp_path / "r.toml").write_text(text)
    with pytest.raises(InvalidRequestError, match=named):
        build_request(tmp_path / "r.toml", {})


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 9)), min_size=1), st.sampled_from([",", " ", ", "]))
def test_layer_ranges_include_both_ends(spans, separator):
    text = separator.join(f"{first}-{first + more}" if more else str(first) for first, more in spans)
    assert parse_layers(text) == [n for n in range(110) if any(first <= n <= first + more for first, more in spans)]


def light(*arguments, **variables):
    command = [sys.executable, "-c", LIGHT_INSTALL, *map(str, arguments)]
    return subprocess.run(command, env=environment(**variables), capture_output=True, text=True)


def test_the_light_install_says_what_the_server_side_needs():
    assert "serve" in light("--help").stdout
    for arguments in (["serve"], ["init", "m", "--rank", 2, "--output", "o"]):
        result = light(*arguments)
        assert result.returncode == 1
        assert result.stderr.endswith("pip install 'pissa-serve[server]'\n")


def test_the_light_install_works_through_a_server(server, finished_job, tmp_path):
    job, key = finished_job

    def run(*arguments):
        result = light(*arguments, "--server", server.url, PISSA_API_KEY=key)
        assert result.returncode == 0, result.stderr
        return result.stdout

    same = ("init", tiny_model("llama"), "--rank", 4, "--tp", 2)
    assert json.loads(run(*same, "--dry-run", "--json"))["layout"]["tp"] == 2
    assert "mean log-probability error" in run(*same, "--output", job.info().output)
    assert job.id in run("jobs", "list", "--status", "succeeded")
    assert "succeeded" in run("jobs", "status", job.id)
    assert "Published" in run("jobs", "wait", job.id)
    assert run("jobs", "logs", job.id) == job.logs()
    assert "succeeded" in run("jobs", "cancel", job.id)
    run("jobs", "download", job.id, tmp_path)
    assert (tmp_path / "manifest.json").exists()
    missing = server.pissa("jobs", "status", "job-none")
    assert (missing.returncode, missing.stderr) == (1, "Error: There is no job 'job-none'.\n")


def test_ctrl_c_cancels_a_job_that_the_command_submitted(server, tmp_path):
    arguments = ["init", tiny_model("llama"), "--rank", 2, "--server", server.url]
    with Command(tmp_path / "log", *arguments, PISSA_API_KEY=server.key) as command:
        eventually(lambda: "Submitted" in command.log.read_text())
        assert command.interrupt() == 130
    job = server.admin.init_job(server.admin.list_init_jobs(limit=1).jobs[0].id)
    eventually(lambda: job.info().status == "cancelled")
