"""The manual's examples, with a tiny model for each real one and the test server for the default one."""

import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import typer

from pissa_serve.clients.cli import build_app
from pissa_serve.clients.cli.recipe import as_fields
from pissa_serve.clients.schemas.init import InitRequest
from pissa_serve.clients.schemas.pools import PoolRequest
from pissa_serve.service.base.settings import Settings
from tests.pissa_server import environment
from tests.tiny_models import tiny_chat_model

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def with_tiny_model(code):
    return re.sub(r"HuggingFaceTB/SmolLM2-135M|Qwen/Qwen3-0.6B", str(tiny_chat_model()), code)


def test_the_python_examples_run(server, tmp_path, monkeypatch):
    """In the pages' order, so that one finds what an earlier one wrote."""
    monkeypatch.chdir(tmp_path)
    for name in ("PISSA_SERVER", "TINKER_BASE_URL"):
        monkeypatch.setenv(name, server.url)
    for name in ("PISSA_API_KEY", "TINKER_API_KEY"):
        monkeypatch.setenv(name, server.key)
    names = {page: {} for page in PAGES}  # an example may go on from an earlier one on its page
    examples = [(page, with_tiny_model(code)) for page in PAGES for code in blocks(page, "python")]
    for page, code in examples:
        if "init_process_group" in code:
            (tmp_path / "rank.py").write_text(code.replace("out/smol", "out/without-ray"))
            ranks = {"RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0}
            subprocess.run([sys.executable, "rank.py"], env=environment(**ranks), check=True)
        else:
            exec(code.replace("http://127.0.0.1:8000", server.url), names[page])
    made = {str(path.parent.relative_to(tmp_path)) for path in tmp_path.rglob("adapter_config.json")}
    assert made == {"out/my-adapter", "my-adapter", "out/smol/adapter", "out/without-ray/adapter"}


def test_the_commands_parse():
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
    commands = [found[1] for line in lines if (found := re.search(r"(?:^|\s|/)pissa ([a-z][^[&]*)&?$", line))]
    assert len(commands) > 15
    for text in commands:
        command, words = typer.main.get_command(build_app()), shlex.split(text, comments=True)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_context("pissa", words)


def test_the_settings_are_valid_and_all_are_described():
    for fields in [tomllib.loads(block) for page in PAGES for block in blocks(page, "toml")]:
        InitRequest(**as_fields(fields)) if "rank" in fields else Settings(**fields)
    for schema, page in ((Settings, "operations"), (PoolRequest, "pools"), (InitRequest, "api")):
        described = set(re.findall(r"`(\w+)`", (ROOT / f"docs/{page}.md").read_text("utf-8")))
        assert schema.model_fields.keys() <= described


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
