"""Tell a residual from a usable model.

The sign is its README, which goes wherever the folder is copied. A field in config.json would also pass into the
complete model that transformers saves once the adapter has been merged back.
"""

import re

from pissa_serve.actors.formats.source import MAX_CONFIG_BYTES, ModelSource
from pissa_serve.actors.formats.weight_files import file_versions
from pissa_serve.clients.errors import ModelError

RESIDUAL_TITLE = "PiSSA residual"
ORIGINAL_LABEL = "Original model"
_README = "README.md"


def refuse_residual(source: ModelSource) -> None:
    """For a pool's base. An init job may split a residual further, since its result does not pass for a model."""
    if _README not in file_versions(source.files) or source.files.size(_README) > MAX_CONFIG_BYTES:
        return
    text = source.files.read(_README).decode("utf-8-sig", errors="replace")
    original = re.search(rf"^- {ORIGINAL_LABEL}: (.{{1,2000}})\. Its licence applies", text, re.MULTILINE)
    if original and f"# {RESIDUAL_TITLE}" in text.splitlines():
        raise ModelError(
            f"{source.name} is a {RESIDUAL_TITLE}, as its {_README} says: the largest components of its projections "
            f"are missing. Start the pool on the original model, {original[1]}, and create the adapter from the init "
            "job."
        )
