"""Reading the JSON schema of a function's parameters, and loosening one that cannot be followed."""

from collections.abc import Mapping
from typing import Any

Schema = Mapping[str, Any]

COMBINERS = {"allOf", "anyOf", "oneOf", "$ref"}
MOST_PROPERTIES = 200  # of one object. With some 500 that are optional, llguidance fails in the middle of a reply.
_TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")
_DEEPEST = 4  # levels that are looked into
_MOST_VARIANTS = 16


def arguments_schema(parameters: Schema | None) -> Schema:
    """The schema of a function's arguments. A function takes none that it does not name."""
    schema = {"type": "object", **(parameters or {"properties": {}})}
    if "properties" in schema and not schema.keys() & COMBINERS:
        return {"additionalProperties": False, **schema}
    return schema


def properties_of(schema: Schema) -> Schema:
    properties = schema.get("properties")
    return properties if isinstance(properties, Mapping) else {}


def required_of(schema: Schema) -> list[str]:
    required = schema.get("required")
    return [name for name in required if isinstance(name, str)] if isinstance(required, list) else []


def is_too_wide(value: object) -> bool:
    """Whether any object in a schema has more than `MOST_PROPERTIES`."""
    pending = [value]
    while pending:
        part = pending.pop()
        if isinstance(part, Mapping):
            if len(properties_of(part)) > MOST_PROPERTIES:
                return True
            pending += part.values()
        elif isinstance(part, list):
            pending += part
    return False


def outline(schema: object, depth: int = 0) -> dict[str, Any]:
    """Only the types, names and lists of strings of a schema. All that the schema allows still fits it."""
    if not isinstance(schema, Mapping) or depth > _DEEPEST:
        return {}
    result: dict[str, Any] = {}
    if schema.get("type") in _TYPES:
        result["type"] = schema["type"]
    choices = schema.get("enum")
    if choices and isinstance(choices, list) and all(isinstance(choice, str) for choice in choices):
        return {"enum": choices}
    if "items" in schema and "prefixItems" not in schema:
        result["items"] = outline(schema["items"], depth + 1)
    properties = properties_of(schema)
    if 0 < len(properties) <= MOST_PROPERTIES:
        result["properties"] = {name: outline(part, depth + 1) for name, part in properties.items()}
        result["required"] = [name for name in required_of(schema) if name in properties]
        if schema.get("additionalProperties") or schema.keys() & {"patternProperties", *COMBINERS}:
            result["additionalProperties"] = True
    return result


def variants(schema: object, root: Schema, depth: int = 0) -> list[Schema]:
    """The alternatives for one parameter, with its references into `root` followed. Most have one `type` each."""
    if not isinstance(schema, Mapping):
        return [{}]
    for keyword in ("$ref", "anyOf", "oneOf", "type") if depth < _DEEPEST else ():
        value = schema.get(keyword)
        others = {name: part for name, part in schema.items() if name != keyword}
        parts: Any = [_defined(value, root)] if keyword == "$ref" else value
        if not isinstance(parts, list) or not 0 < len(parts) <= _MOST_VARIANTS:
            continue
        if keyword == "type":
            parts = [{"type": kind} for kind in parts]
        if all(isinstance(part, Mapping) for part in parts):
            found: list[Schema] = []
            for part in parts:
                found += variants({**others, **part}, root, depth + 1)
                if len(found) > _MOST_VARIANTS:
                    return [schema]
            return found
    return [schema]


def _defined(reference: object, root: Schema) -> object:
    section, _, name = str(reference).removeprefix("#/").partition("/")
    definitions = root.get(section)
    return definitions.get(name) if isinstance(definitions, Mapping) else None


def listed_values(variant: Schema) -> list[Any] | None:
    """The values of an `enum` or a `const`."""
    if "const" in variant:
        return [variant["const"]]
    return variant["enum"] if isinstance(variant.get("enum"), list) else None
