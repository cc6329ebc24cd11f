"""Narrows a JSON schema to what its author meant."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any

_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf")
_OBJECT_KEYWORDS = {"properties", "required", "minProperties", "patternProperties", "additionalProperties"}


def close_objects(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    """Allow an object that lists its properties no others, unless it says so itself.

    JSON Schema allows any others by default, and models then invent them, sometimes without end. Whatever fits
    the result fits `schema`. One that builds objects from several parts is left alone: each would exclude the rest.
    """
    closed = deepcopy(schema)
    nodes = list(_subschemas(closed))
    for node in nodes:
        if node.keys() & {"allOf", "oneOf"} or (node.keys() & {"anyOf", "$ref"} and node.keys() & _OBJECT_KEYWORDS):
            return schema
    for node in nodes:
        listed, required = node.get("properties"), node.get("required", [])
        if (
            isinstance(listed, dict)
            and listed
            and isinstance(required, list)
            and all(isinstance(name, str) and name in listed for name in required)
            and "minProperties" not in node
        ):
            node.setdefault("additionalProperties", False)
    return closed


def _subschemas(node: Any) -> Iterator[dict[str, Any]]:
    if isinstance(node, list):
        for item in node:
            yield from _subschemas(item)
    elif isinstance(node, dict):
        yield node
        yield from _subschemas([node[key] for key in _SCHEMAS if key in node])
        yield from _subschemas(
            [list(node[key].values()) for key in _MAPS_OF_SCHEMAS if isinstance(node.get(key), dict)]
        )
