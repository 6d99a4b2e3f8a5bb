"""What a described model takes of one rank's memory. No torch."""

from pissa_serve.actors.models.architecture import Architecture
from pissa_serve.actors.models.description.decoder import Layer
from pissa_serve.actors.models.description.feed_forward import Mlp
from pissa_serve.actors.models.description.mixers import Attention, DeltaNet, LatentAttention, Mixer
from pissa_serve.actors.models.layouts import Place

STATE_TOKENS = 1024
"""A prompt's or a sample's recurrent state counts as so many tokens of the cache."""


def base_elements(architecture: Architecture, place: Place) -> int:
    """The numbers in this rank's frozen weights, less norms and biases."""
    decoder, layout = architecture.decoder, place.layout
    layers, embedding = place.layers(architecture.num_layers), decoder.vocab_size * decoder.hidden_size // layout.tp
    total = embedding * (place.first_stage + place.last_stage)
    if layout.pp == 1 and architecture.shares_embedding:
        total = embedding
    for p in architecture.projections:
        if p.layer is not None and p.layer in layers:
            total += p.out_features * p.in_features // (layout.tp if p.expert is None else layout.ep * layout.etp)
    routed = [layer for layer in _layers(architecture, place) if not isinstance(layer.feed_forward, Mlp)]
    return total + len(routed) * architecture.num_experts * decoder.hidden_size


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
    """An upper estimate of what a training pass keeps on this rank for its backward pass."""
    hidden, layout, layers = architecture.decoder.hidden_size, place.layout, _layers(architecture, place)
    sizes = [_layer_bytes(layer, hidden, place, item_bytes) for layer in layers]
    kept = len(layers) * item_bytes * hidden // layout.tp if recompute else sum(sizes)
    passing = max(_passing_bytes(layer.mixer) // layout.tp for layer in layers)
    # A stage holds as many micro-batches as there are stages, and one layer's gradients besides.
    return layout.pp * kept + 2 * max(sizes) + passing


def _layers(architecture: Architecture, place: Place) -> list[Layer]:
    return [architecture.decoder.layers[number] for number in place.layers(architecture.num_layers)]


def _layer_bytes(layer: Layer, hidden: int, place: Place, item: int) -> int:
    """Norms keep their input in fp32. Adapters keep the input of each site, for the whole sequence."""
    block, norms = layer.feed_forward, sum(name is not None for name in vars(layer.norms).values())
    if isinstance(block, Mlp):
        features = 4 * block.width
    else:
        per_visit = 4 * block.width + (1 + place.layout.etp) * hidden
        features = block.top_k * per_visit + (4 * block.shared.width if block.shared else 0) + hidden
    shared_out = 4 * norms * hidden + _mixer_bytes(layer.mixer, item) + item * features
    return 2 * item * hidden + shared_out // place.layout.tp


def _mixer_bytes(mixer: Mixer, item: int) -> int:
    """On all tensor-parallel ranks together."""
    match mixer:
        case Attention():
            queries, keys = mixer.heads * mixer.head_size, mixer.kv_heads * mixer.head_size
            return (queries + keys) * (3 * item + 4 * bool(mixer.qk_norm)) + 2 * item * queries * mixer.gated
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
