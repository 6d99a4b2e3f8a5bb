"""The top singular triplets of matrices whose rows are spread over ranks.

The names that need torch load on first use, so a process without it can still call `working_bytes`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pissa_serve.actors.svd.sizing import working_bytes

if TYPE_CHECKING:
    from pissa_serve.actors.svd.solver import top_triplets
    from pissa_serve.actors.svd.triplets import Triplets, pissa_factors

__all__ = ["Triplets", "pissa_factors", "top_triplets", "working_bytes"]

_MODULES = {"Triplets": "triplets", "pissa_factors": "triplets", "top_triplets": "solver"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
