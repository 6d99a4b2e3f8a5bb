"""Our NF4 against bitsandbytes' own, bit for bit."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from pissa_serve.actors.formats import nf4
from pissa_serve.actors.formats.nf4_layout import LEVELS


def assert_as_bitsandbytes(matrix):
    from bitsandbytes import functional as bnb  # slow to import, and not in every environment that collects this file

    packed, state = bnb.quantize_4bit(matrix, blocksize=64, quant_type="nf4")
    codes, scales = nf4.quantize(matrix)
    assert torch.equal(codes, packed.flatten()) and torch.equal(scales, state.absmax)
    assert state.code.tolist() == list(LEVELS)
    assert torch.equal(nf4.dequantize(codes, scales, *matrix.shape), nf4.rounded(matrix))
    return lambda: bnb.dequantize_4bit(packed, state)


@given(
    rows=st.integers(1, 9),
    columns=st.integers(1, 200),
    exponent=st.integers(-140, 100),
    zeros=st.sampled_from([0, 0.5, 1]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_codes_and_scales_for_any_shape_and_size(rows, columns, exponent, zeros, dtype):
    generator = torch.Generator().manual_seed(rows * columns)
    matrix = torch.randn(rows, columns, generator=generator) * 2.0**exponent
    assert_as_bitsandbytes((matrix * (torch.rand(rows, columns, generator=generator) >= zeros)).to(dtype))


def test_values_on_and_beside_every_edge_in_a_matrix_of_several_pieces():
    levels = torch.tensor(LEVELS)
    edges = (levels[1:] + levels[:-1]) / 2
    block = torch.cat((edges, edges.nextafter(levels[1:]), edges.nextafter(levels[:-1]), levels, torch.zeros(3)))
    sizes = torch.rand(1500, 1, generator=torch.Generator().manual_seed(0)) + 0.01
    matrix = block * torch.cat((torch.ones(1, 1), sizes))
    assert matrix.numel() > nf4.CACHED_VALUES
    assert torch.equal(nf4.rounded(matrix), assert_as_bitsandbytes(matrix)())
