"""Checks payloads against a published JSON Schema, for a client that lacks the definition.

The check rejects only values that the definition would certainly reject. A general validator is
too strict for that: pydantic converts some values of another JSON type, and payloads have tags.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import msgspec

from perdure.shared.errors import PayloadError
from perdure.shared.payloads.codec import read_json
from perdure.shared.payloads.codec.errors import RoundTripError, format_value
from perdure.shared.payloads.codec.scalars import CODECS_BY_TAG
from perdure.shared.payloads.codec.value_inspection import TYPE_TAG_KEY
from perdure.shared.payloads.schema_generation import CHECKS_KEYWORD, Schema

JSON_TYPES: dict[str, tuple[str, tuple[type, ...]]] = {
    "null": ("null", (type(None),)),
    "boolean": ("true or false", (bool,)),
    "integer": ("an integer", (int,)),
    "number": ("a number", (int, float)),
    "string": ("a string", (str,)),
    "array": ("an array", (list,)),
    "object": ("an object", (dict,)),
}
BOUNDS = {
    "minimum": ("at least", operator.ge),
    "maximum": ("at most", operator.le),
    "exclusiveMinimum": ("more than", operator.gt),
    "exclusiveMaximum": ("less than", operator.lt),
}
# The string formats that are checked, with the pydantic-core type that parses each.
FORMATS = {name: name for name in ("date", "time", "uuid", "decimal")}
FORMATS |= {"date-time": "datetime", "duration": "timedelta"}
STRING_TAGS = ["bytes", "bytearray", "complex", "enum"]  # A `str` hint may accept these.
NON_MAPPING_TAGS = [*CODECS_BY_TAG, "tuple", "set", "frozenset"]


def check_arguments(name: str, schema: Schema | None, payload: str | None) -> None:
    if schema is None:
        return
    arguments = read_json(payload or "[]", f"the input of {name}")
    names = [parameter["title"] for parameter in schema.get("prefixItems", ())]
    min_count, max_count = schema.get("minItems", 0), schema.get("maxItems", len(arguments))
    if not min_count <= len(arguments) <= max_count:
        problem = "too many positional arguments"
        if len(arguments) < min_count:
            problem = f"missing a required argument: {names[len(arguments)]!r}"
        raise PayloadError(f"wrong arguments for {name}({', '.join(names)}): {problem}")
    for index, argument in enumerate(arguments):
        is_named = index < len(names)
        item = schema["prefixItems"][index] if is_named else schema.get("items")
        label = f"argument {names[index] if is_named else index + 1} of {name}"
        _check_value(argument, item, schema, label)


def check_result(schema_text: str, payload: str, label: str) -> None:
    schema = msgspec.json.decode(schema_text)
    for item in schema.get("prefixItems", ()):
        _check_value(read_json(payload, label), item, schema, label)


def has_checks(schema_text: str) -> bool:
    return CHECKS_KEYWORD in msgspec.json.decode(schema_text)


def _check_value(value: Any, schema: Any, root_schema: Schema, label: str) -> None:
    if type(value) is dict and value.get(TYPE_TAG_KEY) == "unset":
        value = value["value"]
    validator = PayloadValidator(root_schema.get("$defs", {}), _is_plain(schema))
    if error := validator.find_error(value, schema):
        raise error.to_payload_error(label)


@dataclass(slots=True)
class PayloadValidator:
    """Ignores the keywords that it does not know, and resolves a `$ref` only in `definitions`."""

    definitions: Schema
    is_strict: bool  # Values of another JSON type are not converted.

    def find_error(self, value: Any, schema: Any) -> RoundTripError | None:
        if not schema or type(schema) is not dict:
            return None
        reference = schema.get("$ref")
        target = self.definitions.get(reference.rpartition("/")[2], {}) if reference else schema
        if type(value) is dict and TYPE_TAG_KEY in value:
            tag, value = value[TYPE_TAG_KEY], value.get("value")
            if self._excludes_tag(json_type := str(target.get("type")), tag):
                return RoundTripError(f"should be {JSON_TYPES[json_type][0]}; got a {tag}")
            # Fields are compared only with fields, which excludes enums and root models.
            has_fields = tag == "object" and "properties" in target and "root" not in value
            if not (has_fields if reference else tag in ("object", "enum")):
                return None  # Only the definition can check the value of this tag.
        if reference and (error := self.find_error(value, target)):
            return error
        if options := schema.get("anyOf") or schema.get("oneOf"):
            errors = []
            for option in options:
                if (error := self.find_error(value, option)) is None:
                    break
                errors.append(error)
            else:
                return max(errors, key=lambda error: len(error.path))  # the furthest match
        if expected := self._find_expectation(value, schema):
            return RoundTripError(f"should be {expected}; got {format_value(value)}")
        if type(value) is list:
            return self._find_item_error(value, schema)
        return self._find_field_error(value, schema) if type(value) is dict else None

    def _excludes_tag(self, json_type: str, tag: str) -> bool:
        if json_type == "string" and self.is_strict:
            return tag not in STRING_TAGS
        return json_type in ("object", "null") and tag in NON_MAPPING_TAGS

    def _find_expectation(self, value: Any, schema: Schema) -> str | None:
        """Applies enums, bounds and formats only to values that pydantic need not convert."""
        json_type = JSON_TYPES.get(str(schema.get("type")))
        if json_type and type(value) not in json_type[1]:
            return json_type[0] if self.is_strict or not _is_convertible(value, schema) else None
        values = [schema["const"]] if "const" in schema else schema.get("enum")
        if values is not None and value not in values:
            return " or ".join(map(format_value, values[:10]))
        if type(value) is str:
            format_name = schema.get("format")
            if format_name in FORMATS and not _matches_format(format_name, value):
                return f"a {format_name}"
        elif type(value) in (int, float):
            for keyword, (description, is_within) in BOUNDS.items():
                bound = schema.get(keyword)
                if isinstance(bound, int | float) and not is_within(value, bound):
                    return f"{description} {bound}"
        return None

    def _find_item_error(self, items: list[Any], schema: Schema) -> RoundTripError | None:
        prefix, others = schema.get("prefixItems", ()), schema.get("items")
        for index, item in enumerate(items if prefix or others else ()):
            if error := self.find_error(item, prefix[index] if index < len(prefix) else others):
                error.path = (f"[{index}]", *error.path)
                return error
        return None

    def _find_field_error(self, fields: dict[str, Any], schema: Schema) -> RoundTripError | None:
        for name in schema["required"] if type(schema.get("required")) is list else ():
            if name not in fields:
                return RoundTripError("is missing", (f".{name}",))
        properties, others = schema.get("properties", {}), schema.get("additionalProperties")
        for name, field in fields.items():
            if (field_schema := properties.get(name, others)) is False:
                return RoundTripError("is not a known field", (f".{name}",))
            if error := self.find_error(field, field_schema):
                error.path = (f".{name}", *error.path)
                return error
        return None


def _is_convertible(value: Any, schema: Schema) -> bool:
    """Returns whether pydantic may convert `value`, which has another JSON type than `schema`."""
    match schema["type"], value:
        case "array", dict():
            return "prefixItems" in schema  # a named tuple
        case "string", int() | float():
            return "format" in schema and type(value) is not bool  # a timestamp for a date
        case "integer" | "number", str():
            return _matches_format("float", value)
        case "boolean" | "integer" | "number", int() | float() | str():
            return True
    return False


def _is_plain(schema: Any) -> bool:
    """Returns whether the hint of `schema` has only JSON's types, so that nothing is converted."""
    if not isinstance(schema, dict):
        return True
    nested = [schema.get("items"), schema.get("additionalProperties"), *schema.get("anyOf", ())]
    plain_keywords = {"type", "title", "items", "additionalProperties", "anyOf"}
    return schema.keys() <= plain_keywords and all(map(_is_plain, nested))


def _matches_format(name: str, text: str) -> bool:
    parse = float if name == "float" else _get_pydantic_parser(FORMATS[name])
    try:
        parse(text)
    except ValueError:
        return False
    return True


@cache
def _get_pydantic_parser(core_type: str) -> Callable[[str], Any]:
    from pydantic_core import SchemaValidator

    return SchemaValidator({"type": core_type}, {"allow_inf_nan": True}).validate_python
