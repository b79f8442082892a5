"""Pydantic's JSON, with a tag for each value that it would change.

Only pydantic runs a type's own serializer, and only a tag keeps a time zone's name, so a value that
has both needs this form.
"""

from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
from pydantic_core import SchemaSerializer, SchemaValidator, core_schema

from perdure.shared.payloads.codec import numbers, tags
from perdure.shared.payloads.codec.compare import check_round_trip
from perdure.shared.payloads.codec.core_schemas import Schema, rewrite_schema
from perdure.shared.payloads.codec.registry import TYPES_BY_CLASS

_TAGGED_NODE_TYPES = frozenset({"datetime", "time", "bytes", "any", "is-instance"})


def build_serializer(schema: Schema) -> SchemaSerializer:
    rewriter = partial(_rewrite_node, schema.get("definitions", []))
    return SchemaSerializer(rewrite_schema(schema, rewriter), _use_prebuilt=False)


def _rewrite_node(definitions: list[Any], node: Schema, owner: Schema) -> Schema:
    is_tagged = node.get("type") in _TAGGED_NODE_TYPES and "serialization" not in node
    if is_tagged or node.get("cls") in TYPES_BY_CLASS:
        node["serialization"] = core_schema.plain_serializer_function_ser_schema(_encode_tagged)
    elif node.get("type") in ("model-field", "dataclass-field") and "default" in node["schema"]:
        default = node["schema"]["default"]
        if not _is_valid(core_schema.definitions_schema(node["schema"], definitions), default):
            # Pydantic does not validate a default, so only an omitted field can have this value.
            node["serialization_exclude_if"] = partial(_is_identical, default)
    return node


def _encode_tagged(value: Any) -> Any:
    return msgspec.json.decode(numbers.write_json(tags.encode_value(value, Any)))


def _is_valid(schema: Any, value: Any) -> bool:
    with suppress(Exception):
        return _is_identical(value, SchemaValidator(schema).validate_python(value))
    return False


def _is_identical(expected: Any, actual: Any) -> bool:
    with suppress(Exception):
        check_round_trip(expected, actual)
        return True
    return False
