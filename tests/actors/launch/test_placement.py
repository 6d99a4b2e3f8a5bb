import pytest

from pissa_serve.actors.launch.placement import bundle_size, group_sizes
from pissa_serve.clients.schemas.layout import Layout


@pytest.mark.parametrize(
    ("ranks", "together", "room", "size"),
    [
        (8, (4, 1), [0, 8], 4),
        (8, (4, 1), [6, 6], 4),
        (8, (4, 2), [6, 2], 2),
        (8, (2, 4), [4, 4], 4),
        (8, (8, 8), [4, 4], 1),
        (4, (2, 2), [3, 1], 1),
        (3, (), [3], 1),
    ],
)
def test_groups_stay_within_nodes_only_where_all_of_them_fit(ranks, together, room, size):
    assert bundle_size(ranks, together, room) == size


@pytest.mark.parametrize(
    ("layout", "room", "size"),
    [
        (Layout(ep=8, ranks=16), [4, 8, 8], 8),
        (Layout(tp=2, ep=4, etp=2, ranks=16), [6, 8, 8], 8),
        (Layout(tp=4, ep=8, ranks=8), [4, 4], 4),
        (Layout(tp=4, ep=6, ranks=12), [8, 8], 4),
    ],
)
def test_experts_share_a_node_where_that_splits_no_tensor_parallel_group(layout, room, size):
    assert bundle_size(layout.ranks, group_sizes(layout), room) == size
