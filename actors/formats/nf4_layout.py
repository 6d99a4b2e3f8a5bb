"""The tensors and the configuration of a model that transformers and bitsandbytes load in NF4. No torch."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pissa_serve.actors.formats.projection import Projection
from pissa_serve.actors.formats.tensor_files import TensorSpec
from pissa_serve.clients.schemas.base import DType

BLOCK = 64
PIECE_VALUES = 2**18
LEVELS = (
    -1.0,
    -0.6961928009986877,
    -0.5250730514526367,
    -0.39491748809814453,
    -0.28444138169288635,
    -0.18477343022823334,
    -0.09105003625154495,
    0.0,
    0.07958029955625534,
    0.16093020141124725,
    0.24611230194568634,
    0.33791524171829224,
    0.44070982933044434,
    0.5626170039176941,
    0.7229568362236023,
    1.0,
)
SCALES, TABLE, STATE = ".absmax", ".quant_map", ".quant_state.bitsandbytes__nf4"
"""The endings of the three tensors that go with a weight's codes, which have the weight's own name."""


@dataclass(frozen=True)
class Nf4Layout:
    matrices: Mapping[str, Projection]
    """Those in 4 bits, by their tensors. Each is kept as [out, in], even where the source holds [in, out]."""
    float_modules: tuple[str, ...]
    """transformers takes every linear module that is not listed here for a quantized one."""
    dtype: DType

    def specs(self, tensor: str) -> dict[str, TensorSpec]:
        count = self.matrices[tensor].out_features * self.matrices[tensor].in_features
        return {
            tensor: TensorSpec("U8", (-(-count // 2), 1)),
            tensor + SCALES: TensorSpec("F32", (-(-count // BLOCK),)),
            tensor + TABLE: TensorSpec("F32", (len(LEVELS),)),
            tensor + STATE: TensorSpec("U8", (len(self.state(tensor)),)),
        }

    def state(self, tensor: str) -> bytes:
        shape = self.matrices[tensor].out_features, self.matrices[tensor].in_features
        return json.dumps({"quant_type": "nf4", "blocksize": BLOCK, "dtype": self.dtype, "shape": shape}).encode()

    @property
    def config(self) -> dict[str, Any]:
        """config.json's `quantization_config`."""
        return {
            "quant_method": "bitsandbytes",
            "load_in_4bit": True,
            "load_in_8bit": False,
            "bnb_4bit_quant_type": "nf4",
            "bnb_4bit_compute_dtype": self.dtype,
            "bnb_4bit_use_double_quant": False,
            "bnb_4bit_quant_storage": "uint8",
            "llm_int8_skip_modules": list(self.float_modules),
        }


def weight_of(name: str) -> str:
    """The weight that a tensor goes with, which may be itself."""
    return name.removesuffix(SCALES).removesuffix(TABLE).removesuffix(STATE)


def aligned_rows(columns: int) -> int:
    """Every so many rows, a row begins with a new block."""
    return BLOCK // math.gcd(columns, BLOCK)


def row_pieces(rows: range, columns: int, values: int = PIECE_VALUES) -> list[range]:
    """Cut rows into runs of about so many values. If the first begins with a new block, all do."""
    unit = aligned_rows(columns)
    step = unit * max(1, values // (unit * columns))
    return [rows[start : start + step] for start in range(0, len(rows), step)]
