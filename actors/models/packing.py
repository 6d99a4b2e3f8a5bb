"""Deal sequences to data-parallel replicas and to micro-batches. No torch."""

from collections.abc import Sequence


def plan_micro_batches(sizes: Sequence[tuple[int, int]], replicas: int, budget: int) -> list[list[list[int]]]:
    """For each replica and micro-batch, the indices of its sequences, given each sequence's (owner, tokens).

    All replicas get equally many micro-batches, since experts make them wait for each other; some may be empty. A
    sequence above the budget goes alone. Within a micro-batch, one owner's sequences are neighbours.
    """
    dealt: list[list[int]] = [[] for _ in range(replicas)]
    loads = [0] * replicas
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index][1]):
        replica = loads.index(min(loads))
        dealt[replica].append(index)
        loads[replica] += sizes[index][1]
    plans = [fill(sorted(indices, key=sizes.__getitem__), [size for _, size in sizes], budget) for indices in dealt]
    depth = max(map(len, plans))
    return [plan + [[] for _ in range(depth - len(plan))] for plan in plans]


def fill(indices: Sequence[int], sizes: Sequence[int], budget: int) -> list[list[int]]:
    """Cut `indices` into consecutive groups, each as long as its sizes fit the budget."""
    groups: list[list[int]] = []
    room = -1
    for index in indices:
        if sizes[index] > room:
            groups.append([])
            room = budget
        groups[-1].append(index)
        room -= sizes[index]
    return groups
