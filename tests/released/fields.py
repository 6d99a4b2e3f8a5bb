"""The fields of a pydantic type, at any depth, as facts such as `loss.kind`, `loss.kind = 'ppo'` and `needs data`."""

from pydantic import TypeAdapter


def field_facts(annotation, path="", is_input=True):
    """Nobody has to supply an output's fields, so those need nothing."""
    schema = TypeAdapter(annotation).json_schema(mode="validation" if is_input else "serialization")
    facts = _facts(schema, schema.get("$defs", {}), path)
    return {fact for fact in facts if is_input or not fact.startswith("needs ")}


def _facts(schema, definitions, path):
    if "$ref" in schema:
        return _facts(definitions[schema["$ref"].rpartition("/")[2]], definitions, path)
    if forms := schema.get("anyOf") or schema.get("oneOf"):
        each = [_facts(form, definitions, path) for form in forms if form.get("type") != "null"]
        common = set.intersection(*each)
        return {fact for fact in set.union(*each) if fact in common or not fact.startswith("needs ")}
    choices = [schema["const"]] if "const" in schema else schema.get("enum", [])
    facts = {f"{path} = {choice!r}" for choice in choices}
    for name, field in schema.get("properties", {}).items():
        inner = f"{path}.{name}" if path else name
        facts |= {inner} | _facts(field, definitions, inner)
        if name in schema.get("required", []):
            facts.add(f"needs {inner}")
    for contents in (schema.get("items"), schema.get("additionalProperties")):
        if isinstance(contents, dict):
            facts |= _facts(contents, definitions, path)
    return facts
