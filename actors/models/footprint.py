"""What a described model takes of one rank's memory. No torch."""

from pissa_serve.actors.models.architecture import Architecture
from pissa_serve.actors.models.description.decoder import Layer
from pissa_serve.actors.models.description.feed_forward import Experts, Mlp
from pissa_serve.actors.models.description.linear import Linear
from pissa_serve.actors.models.description.mixers import Attention, DeltaNet, LatentAttention, Mixer
from pissa_serve.actors.models.layouts import Place

MARGIN = 1.05
"""For what is not counted: the softmaxes' sums, the routers' choices and the adapters' narrow products."""
STATE_TOKENS = 1024
"""A prompt's or a sample's recurrent state counts as so many tokens of the cache."""


def base_elements(architecture: Architecture, place: Place) -> int:
    """The numbers in this rank's frozen weights, less norms and biases."""
    decoder, layout = architecture.decoder, place.layout
    hidden, embedding = decoder.hidden_size, decoder.vocab_size * decoder.hidden_size // layout.tp
    shared = layout.pp == 1 and architecture.shares_embedding
    total = embedding if shared else embedding * (place.first_stage + place.last_stage)
    for layer in _layers(architecture, place):
        total += sum(_elements(block.linears(hidden)) for _, block in layer.dense_blocks()) // layout.tp
        if isinstance(experts := layer.feed_forward, Experts):
            routed = experts.count * _elements(experts.expert_linears(hidden)) // (layout.ep * layout.etp)
            total += routed + experts.count * hidden  # and the router
    return total


def cache_bytes_per_token(architecture: Architecture, place: Place, item_bytes: int) -> int:
    """Keys and values, and a token's share of a recurrent state. A GPU sets aside the most that each could need."""
    tp, total = place.layout.tp, 0
    for mixer in (layer.mixer for layer in _layers(architecture, place)):
        if isinstance(mixer, DeltaNet):
            matrices = 4 * mixer.value_heads * mixer.key_size * mixer.value_size
            total += -(-(matrices + item_bytes * (mixer.taps - 1) * mixer.channels) // (tp * STATE_TOKENS))
        else:
            heads, size = mixer.cached(tp)
            total += 2 * heads * size * item_bytes
    return total


def activation_bytes_per_token(architecture: Architecture, place: Place, item_bytes: int, recompute: bool) -> int:
    """An upper estimate of the most that a training pass holds on this rank, but for its logits."""
    hidden, layout, layers = architecture.decoder.hidden_size, place.layout, _layers(architecture, place)
    if recompute:
        kept = len(layers) * item_bytes * hidden // layout.tp
    else:
        kept = sum(_layer_bytes(layer, hidden, place, item_bytes) for layer in layers)
    in_flight = layout.pp - place.pp  # a micro-batch for this stage, and one for each later one
    return int(MARGIN * in_flight * kept) + backward_bytes_per_token(architecture, place, item_bytes, recompute)


def backward_bytes_per_token(architecture: Architecture, place: Place, item_bytes: int, recompute: bool) -> int:
    """The part of it that exists only while the backward pass is in a layer: gradients, and what is recomputed."""
    hidden, layers = architecture.decoder.hidden_size, _layers(architecture, place)
    largest = max(_layer_bytes(layer, hidden, place, item_bytes) for layer in layers)
    passing = max(_passing_bytes(layer.mixer) for layer in layers) // place.layout.tp
    return int(MARGIN * ((2 if recompute else 1) * largest + passing))


def _elements(linears: list[Linear]) -> int:
    return sum(linear.inputs * sum(linear.outputs.values()) for linear in linears)


def _layers(architecture: Architecture, place: Place) -> list[Layer]:
    return [architecture.decoder.layers[number] for number in place.layers(architecture.num_layers)]


def _layer_bytes(layer: Layer, hidden: int, place: Place, item: int) -> int:
    """Norms keep their input in fp32. Adapters keep the input of each site, for the whole sequence."""
    block, norms = layer.feed_forward, sum(name is not None for name in vars(layer.norms).values())
    if isinstance(block, Mlp):
        features = 4 * block.width
    else:
        per_visit = (7 if block.clamped else 4) * block.width + (1 + place.layout.etp) * hidden
        features = block.top_k * per_visit + (4 * block.shared.width + 2 * hidden if block.shared else 0)
    shared_out = 4 * norms * hidden + _mixer_bytes(layer.mixer, item) + item * features
    return 2 * item * hidden + shared_out // place.layout.tp


def _mixer_bytes(mixer: Mixer, item: int) -> int:
    """On all tensor-parallel ranks together."""
    match mixer:
        case Attention():
            queries, keys = mixer.heads * mixer.head_size, mixer.kv_heads * mixer.head_size
            return (queries + keys) * (2 * item + 4 * bool(mixer.qk_norm)) + 2 * item * queries * mixer.gated
        case LatentAttention():
            latents = (mixer.query_latent or 0) + mixer.kv_latent
            return 5 * item * mixer.heads * mixer.key_size + (4 + item) * latents
        case DeltaNet():
            keys, values = mixer.value_heads * mixer.key_size, mixer.value_heads * mixer.value_size
            return 2 * item * (mixer.channels + keys) + (12 + 2 * item) * values


def _passing_bytes(mixer: Mixer) -> int:
    """The delta rule is computed again in the backward pass, in fp32, for one layer at a time."""
    if not isinstance(mixer, DeltaNet):
        return 0
    states = mixer.key_size * (2 * mixer.key_size + 3 * mixer.value_size) // 64
    return 4 * mixer.value_heads * (12 * mixer.key_size + 8 * mixer.value_size + 6 * 64 + states)
