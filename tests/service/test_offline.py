"""`pissa init` without a server."""

import json
import signal

import pytest

from tests.pissa_server import Command, pissa
from tests.ray_cluster import eventually
from tests.tiny_models import tiny_model


def test_one_command_publishes_and_a_second_is_answered_from_the_artifact(tmp_path):
    (tmp_path / "recipe.toml").write_text('rank = 8\nalpha = 6\nlayers = "1"\nverify = false\nranks = 1\n')
    arguments = ["init", tiny_model("llama"), "--config", tmp_path / "recipe.toml", "--rank", 3]
    arguments += ["--targets", "q_proj", "v_proj", "--output", tmp_path / "out [red]"]
    with Command(tmp_path / "log", *arguments) as command:
        assert command.process.wait() == 0, command.log.read_text()
        assert command.processes() == []
    assert f"Published {tmp_path / 'out [red]'}" in command.log.read_text()
    assert "Decomposing" in command.log.read_text()

    again = pissa(*arguments, "--json")
    manifest = json.loads(again.stdout)
    assert "Starting" not in again.stderr
    assert (manifest["settings"]["rank"], manifest["settings"]["alpha"]) == (3, 6)
    assert [matrix["name"] for matrix in manifest["matrices"]] == [
        "model.layers.1.self_attn.q_proj",
        "model.layers.1.self_attn.v_proj",
    ]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--rank", 5000], "_proj"),
        (["--ranks", 4096], "4096 ranks"),
        (["--dtype", "int8"], "dtype"),
        (["--output", "/dev/null/below"], "/dev/null"),
    ],
)
def test_a_refusal_names_its_cause_and_comes_before_ray(tmp_path, arguments, named):
    result = pissa("init", tiny_model("llama"), "-r", 2, "-o", tmp_path / "out", *arguments, PYTHONPROFILEIMPORTTIME=1)
    lines = result.stderr.splitlines()
    assert result.returncode == 1
    assert lines[-1].startswith("Error: ")
    assert named in lines[-1]
    assert "Traceback" not in result.stderr
    assert "torch" not in {line.rpartition("|")[2].strip() for line in lines}
    assert "Starting" not in result.stderr
    assert not (tmp_path / "out").exists()


def test_a_dry_run_writes_nothing(tmp_path):
    result = pissa("init", tiny_model("llama"), "--rank", 2, "--output", tmp_path / "out", "--dry-run")
    assert result.returncode == 0
    for text in ("down_proj", "64 x 96", "Memory per rank", "To write"):
        assert text in result.stdout
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("how", ["ctrl-c", "sigterm"])
def test_a_signal_cancels_and_leaves_no_process(tmp_path, how):
    with (
        Command(tmp_path / "log", "init", tiny_model("llama"), "-r", 2, "-o", tmp_path / "out") as command,
        command.slow_ranks(),
    ):
        eventually(lambda: command.processes("ray::RankActor" if how == "ctrl-c" else "raylet"), 120)
        ray_folder = command.ray_folder()
        if how == "ctrl-c":
            command.interrupt()
        else:
            command.process.send_signal(signal.SIGTERM)
        assert command.process.wait(60) == 130
        assert command.processes() == []
    assert command.log.read_text().endswith("Cancelled.\n")
    assert not ray_folder.exists()
    assert not (tmp_path / "out/manifest.json").exists()


def test_the_cluster_in_ray_address_is_joined_and_left_running(server, tmp_path):
    arguments = ["init", tiny_model("llama"), "-r", 2, "--ranks", 1, "--no-verify", "-o", tmp_path / "out"]
    with Command(tmp_path / "log", *arguments, **server.ray_variables()) as command:
        eventually(lambda: server.processes("ray::RankActor.start"), 120)
        assert command.processes("raylet") == []
        assert command.process.wait() == 0, command.log.read_text()
    assert (tmp_path / "out/manifest.json").exists()
    assert server.request("GET", "/readyz").status_code == 200
