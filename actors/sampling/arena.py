"""What sampling keeps between steps: keys and values in blocks, and a recurrent state for each prompt and sample."""

import itertools

import torch
from torch import Tensor

from pissa_serve.actors.kernels.pages import BLOCK_TOKENS, blocks_for
from pissa_serve.actors.models.description.mixers import DeltaNet
from pissa_serve.actors.models.footprint import STATE_TOKENS
from pissa_serve.actors.models.megatron.stage import Stage
from pissa_serve.actors.sampling.schedule import SCRATCH_STATE


def state_blocks(stage: Stage) -> int:
    """How many blocks a prompt or a sample is charged for its state. It is the same on all ranks."""
    recurrent = any(isinstance(layer.mixer, DeltaNet) for layer in stage.architecture.decoder.layers)
    return blocks_for(STATE_TOKENS) if recurrent else 0


class Arena:
    """A GPU takes all its memory at the first use, and it never moves. A CPU takes it only as needed."""

    def __init__(self, stage: Stage, blocks: int) -> None:
        place, device = stage.groups.place, stage.groups.device
        self.fixed, self._most = device.type == "cuda", blocks
        self._most_states = 1 + blocks // (1 + state_blocks(stage))
        self.blocks = self._states = 0
        self.keys_and_values: dict[int, list[Tensor]] = {}
        """By layer, both [slots, this rank's heads, head size]."""
        self.states: dict[int, list[Tensor]] = {}
        """By layer, the convolution's last inputs [states, taps − 1, channels] and the delta rule's matrices."""
        for layer in place.layers(stage.architecture.num_layers):
            mixer, tp = stage.architecture.decoder.layers[layer].mixer, place.layout.tp
            if isinstance(mixer, DeltaNet):
                inputs = torch.empty(0, mixer.taps - 1, mixer.channels // tp, dtype=stage.dtype, device=device)
                matrices = torch.empty(0, mixer.value_heads // tp, mixer.key_size, mixer.value_size, device=device)
                self.states[layer] = [inputs, matrices]
            else:
                self.keys_and_values[layer] = [torch.empty(0, *mixer.cached(tp), dtype=stage.dtype, device=device)] * 2

    def hold(self, blocks: int) -> None:
        """Make sure that the first so many blocks exist."""
        if blocks > self.blocks:
            self.blocks = self._most if self.fixed else min(self._most, 2 * blocks)
            _resize(self.keys_and_values, self.blocks * BLOCK_TOKENS)

    def hold_states(self, states: int) -> None:
        if self.states and states > self._states:
            self._states = max(states, self._most_states if self.fixed else min(self._most_states, 2 * states))
            _resize(self.states, self._states)
            for tensor in itertools.chain(*self.states.values()):
                tensor[SCRATCH_STATE] = 0  # padding rows read it, and are then routed to experts

    def idle(self) -> None:
        if not self.fixed:
            self.blocks = self._states = 0
            _resize(self.keys_and_values, 0)
            _resize(self.states, 0)

    def copy(self, sources: Tensor, targets: Tensor) -> None:
        """The keys and values in some slots, to others."""
        for tensor in itertools.chain(*self.keys_and_values.values()):
            tensor.index_copy_(0, targets, tensor.index_select(0, sources))

    def write(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Store each row in its slot, and give all the layer's keys and values."""
        keys, values = self.keys_and_values[layer]
        return keys.index_copy_(0, slots, key), values.index_copy_(0, slots, value)


def _resize(layers: dict[int, list[Tensor]], rows: int) -> None:
    for tensors in layers.values():
        for index, old in enumerate(tensors):
            tensors[index] = old.new_empty(rows, *old.shape[1:])
            if 0 < len(old) < rows:
                tensors[index][: len(old)] = old
