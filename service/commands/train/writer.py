"""Writes a run's adapter, checkpoints or merged model, each with what it needs to be prompted and to stop."""

import copy
import json
import re
import shutil
from pathlib import Path
from typing import Any

from pissa_serve.clients.sdk.adapter import Adapter
from pissa_serve.clients.sdk.flows import Blocking
from pissa_serve.service.commands.train.run_folder import RunFolder, writing
from pissa_serve.service.commands.train.stopping import stop_tokens
from pissa_serve.service.commands.train.tokens.encoding import Encoder
from pissa_serve.service.commands.train.tokens.tokenizer import GENERATION

STAGING, ADAPTER = ".export", "adapter"
_CHECKPOINT = re.compile(r"checkpoint-([1-9][0-9]*)")
_TOKENIZER_FILE = re.compile(
    r"(additional_)?chat_template.*|tokenizer.*|vocab\..*|merges\.txt|(special_tokens_map|added_tokens)\.json"
)
_HOW_TO_STOP = """
## Prompting and stopping

It was trained with the tokenizer and chat template in this folder, and ends its answers with {ends}.
PEFT and vLLM take the original model's generation settings, so give them those in this folder:
`model.generation_config = GenerationConfig.from_pretrained("THIS_FOLDER")` in transformers, and
`--tokenizer THIS_FOLDER --generation-config THIS_FOLDER` in vLLM.
"""


class Writer:
    def __init__(self, folder: RunFolder, encoder: Encoder, generation: dict[str, Any], own_tokenizer: bool) -> None:
        """`generation` is the original model's. `own_tokenizer` tells that the tokenizer is not."""
        self._folder, self._staging, self._generation = folder, folder.path / STAGING, generation
        self._ends, self._tokenizer = sorted(encoder.ends), copy.copy(encoder.tokenizer)
        self._tokenizer.chat_template = encoder.new_template or encoder.tokenizer.chat_template
        self._tokenizer_differs = own_tokenizer or bool(encoder.new_template)

    def write_checkpoint(self, adapter: Adapter[Blocking], step: int, limit: int | None) -> None:
        """A folder of that name is whole. Older ones go only once it is."""
        root = self._folder.path
        with writing(root):
            if not (root / f"checkpoint-{step}").exists():
                self._staged(adapter, merged=False).rename(root / f"checkpoint-{step}")
            named = filter(None, (_CHECKPOINT.fullmatch(entry.name) for entry in root.iterdir()))
            for old in sorted(int(name[1]) for name in named if int(name[1]) <= step)[: -limit if limit else 0]:
                shutil.rmtree((root / f"checkpoint-{old}").rename(self._cleared_staging()))

    def write_result(self, adapter: Adapter[Blocking], merged: bool) -> None:
        root = self._folder.path
        with writing(root):
            staged = self._staged(adapter, merged)
            self._folder.update(export="merged" if merged else "peft")
            _move_files(staged, root)
            if merged:
                _move_files(self._staged(adapter, merged=False), root / ADAPTER)

    def _cleared_staging(self) -> Path:
        shutil.rmtree(self._staging, ignore_errors=True)
        return self._staging

    def _staged(self, adapter: Adapter[Blocking], merged: bool) -> Path:
        """An export does not replace files, and these are changed after it. So it is made in an empty folder."""
        folder = adapter.export(self._cleared_staging(), merged=merged)
        self.complete(folder, merged)
        return folder

    def complete(self, folder: Path, merged: bool) -> None:
        """Adds the tokenizer and the generation settings to an export. A merged model comes with the original's."""
        if self._tokenizer_differs or not merged:
            for stale in [entry for entry in folder.iterdir() if _TOKENIZER_FILE.fullmatch(entry.name)]:
                shutil.rmtree(stale) if stale.is_dir() else stale.unlink()
            self._tokenizer.save_pretrained(folder)
        path = folder / GENERATION
        settings = json.loads(path.read_bytes()) if path.exists() else self._generation
        path.write_text(json.dumps(self._stopping(settings), indent=2) + "\n")
        if not merged:
            ends = " or ".join(f"`{token}`" for token in self._tokenizer.convert_ids_to_tokens(self._ends))
            with (folder / "README.md").open("a", encoding="utf-8") as readme:
                readme.write(_HOW_TO_STOP.format(ends=ends))

    def _stopping(self, settings: dict[str, Any]) -> dict[str, Any]:
        stops = [*stop_tokens(settings), *self._ends, self._tokenizer.eos_token_id]
        # With that mark, transformers may make the settings anew from config.json.
        own = {key: value for key, value in settings.items() if key != "_from_model_config"}
        return own | {"eos_token_id": list(dict.fromkeys(token for token in stops if token is not None))}


def _move_files(source: Path, target: Path) -> None:
    for file in [each for each in source.rglob("*") if each.is_file()]:
        (moved := target / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        file.replace(moved)
    shutil.rmtree(source)
