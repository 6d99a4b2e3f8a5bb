import json

from tests.released import surface

lines = [f"{json.dumps(thing)}: {json.dumps(facts)}" for thing, facts in surface(with_imports=False).items()]
print("{", ",\n".join(lines), "}", sep="\n")
