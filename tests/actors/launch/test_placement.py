import pytest

from pissa_serve.actors.launch.placement import bundle_size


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
