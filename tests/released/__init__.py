"""What programs written against a release can rely on: its Python names, commands, routes and settings.

A surface maps each public thing to its facts. A fact says what the thing offers, or, after `needs`, what a caller must
give it. `0.1.0.json` is that release's surface and never changes. To record another, put its code first on PYTHONPATH
and run `python -m tests.released > tests/released/VERSION.json`.
"""

from tests.released.interfaces import commands, routes, settings
from tests.released.python_names import python_names


def surface(with_imports=True):
    """A name that a module only imports was never promised, but it does keep a promise after a move."""
    things = python_names(with_imports) | commands() | routes() | settings()
    return {thing: sorted(set(facts)) for thing, facts in sorted(things.items())}


def broken_promises(released, today):
    """Additions break nothing, unless a released call now needs them."""
    broken = []
    today = {thing.replace(":path}", "}"): facts for thing, facts in today.items()} | today  # it takes a segment too
    for thing, promised in released.items():
        if thing not in today:
            broken.append(f"{thing} is gone")
            continue
        lost = [fact for fact in promised if fact not in today[thing] and not fact.startswith("needs ")]
        broken += [f"{thing} has lost {fact}" for fact in lost]
        for need in (fact for fact in today[thing] if fact.startswith("needs ") and fact not in promised):
            holder = need.removeprefix("needs ").rpartition(".")[0]
            if not holder or holder in promised:  # a part of a new, optional field may be required
                broken.append(f"{thing} now {need}")
    return broken
