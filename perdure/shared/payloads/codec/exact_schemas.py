"""Recognizes a value that pydantic's JSON preserves, so that its output need not be compared.

That holds if the core schema has only nodes and options that convert nothing, and the value has
exactly each node's type. As in `plain_values`, any other value takes the general path, which also
reports every error. Both paths write the same text.
"""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from math import isfinite
from typing import Any
from uuid import UUID

from pydantic_core import TzInfo

from perdure.shared.payloads.codec.core_schemas import Schema
from perdure.shared.payloads.codec.plain_values import MAX_ITEM_COUNT, MAX_TEXT_LENGTH
from perdure.shared.protocol.limits import MAX_PAYLOAD_DEPTH

_NEUTRAL_KEYS = {
    *("type", "ref", "metadata", "schema", "definitions", "schema_ref", "cls", "config", "title"),
    *("fields", "model_name", "items_schema", "keys_schema", "values_schema", "members"),
    *("sub_type", "expected", "default", "default_factory", "default_factory_takes_data"),
    *("microseconds_precision", "frozen", "validation_alias", "serialization_alias"),
    *("validate_by_alias", "validate_by_name", "serialize_by_alias", "from_attributes"),
}
_NEUTRAL_OPTIONS = [
    *(("custom_init", False), ("root_model", False), ("computed_fields", [])),
    *(("extra_fields_behavior", "forbid"), ("extra_fields_behavior", "ignore")),
]
# These can reject a value, but cannot change it.
_CONSTRAINT_KEYS = {"gt", "ge", "lt", "le", "multiple_of", "min_length", "max_length", "pattern"}
_CONSTRAINT_KEYS |= {"max_digits", "decimal_places", "strict"}


@dataclass(slots=True)
class MatchResult:
    item_count: int = 0
    text_length: int = 0
    has_unset_fields: bool = False


type Statements = list[str]  # They return False unless `value` matches, and may reassign it.


class _UnsupportedSchemaError(Exception):
    pass


class ExactSchema:
    """Generates a function for each model, because a call for each field takes twice as long."""

    def __init__(self, schema: Schema) -> None:
        self.has_constraints = False  # if so, the output must still be validated
        self._definitions = {node["ref"]: node for node in schema.get("definitions", ())}
        self._statements: dict[tuple[str, int], Statements] = {}  # by reference and depth
        self._globals: dict[str, Any] = {}  # The source has no text from the schema.
        self._match: Callable[[Any, MatchResult], bool] | None
        try:
            self._match = self._globals[self._define_function(self._compile_node(schema, 1))]
        except _UnsupportedSchemaError, SyntaxError:  # Python limits the depth of nested loops.
            self._match = None

    def match_value(self, value: Any) -> MatchResult | None:
        """Raises `KeyError` if a model lacks a field."""
        result = MatchResult()
        is_exact = self._match is not None and self._match(value, result)
        return result if is_exact and result.text_length < MAX_TEXT_LENGTH else None

    def _define_global(self, value: Any) -> str:
        self._globals[name := f"global_{len(self._globals)}"] = value
        return name

    def _define_function(self, body: Statements) -> str:
        name = self._define_global(None)
        lines = [f"def {name}(value, result):", *_indent_lines([*body, "return True"])]
        # With this file's name, the determinism guard does not monitor it as user code.
        exec(compile("\n".join(lines), __file__, "exec"), self._globals)
        return name

    def _require_type(self, cls: type, is_exact: Callable[[Any], bool] | None = None) -> Statements:
        condition = f"type(value) is {self._define_global(cls)}"
        if is_exact is not None:
            condition += f" and {self._define_global(is_exact)}(value)"
        return _require_true(condition)

    def _compile_node(self, node: Schema, depth: int) -> Statements:
        if depth > MAX_PAYLOAD_DEPTH:  # as in any recursive schema
            raise _UnsupportedSchemaError
        self._check_options(node)
        match node:
            case {"type": "definitions" | "default" | "model-field", "schema": child}:
                return self._compile_node(child, depth)
            case {"type": "definition-ref", "schema_ref": name} if name in self._definitions:
                if (key := (name, depth)) not in self._statements:
                    self._statements[key] = self._compile_node(self._definitions[name], depth)
                return self._statements[key]
            case {"type": "nullable", "schema": child}:
                return ["if value is not None:", *_indent_lines(self._compile_node(child, depth))]
            case {"type": "list", "items_schema": child}:
                body = _indent_lines(self._compile_node(child, depth + 1))
                return [
                    *self._require_type(list),
                    *_count_items("value"),
                    "for value in value:",
                    *body,
                ]
            case {"type": "dict", "keys_schema": {"type": "str"} as keys, "values_schema": child}:
                body = self._compile_node(keys, depth)
                body = _indent_lines([*body, "value = item", *self._compile_node(child, depth + 1)])
                loop = "for value, item in value.items():"
                return [*self._require_type(dict), *_count_items("value"), loop, *body]
            case {"type": "model", "schema": {"type": "model-fields"}}:
                function = self._define_function(self._compile_model(node, depth))
                return _require_true(f"{function}(value, result)")
            case {"type": "enum", "members": members}:
                if {type(member.value) for member in members} in ({str}, {int}):
                    return self._require_type(node["cls"], frozenset(members).__contains__)
            case {"type": "literal", "expected": members} if {*map(type, members)} == {str}:
                return self._require_type(str, frozenset(members).__contains__)
            case {"type": "str"}:
                return [*self._require_type(str), "result.text_length += len(value)"]
            case {"type": name} if name in _SCALAR_CHECKS:
                return self._require_type(*_SCALAR_CHECKS[name])
        raise _UnsupportedSchemaError

    def _compile_model(self, node: Schema, depth: int) -> Statements:
        self._check_options(node.get("config", {}))
        self._check_options(node["schema"])
        fields, keys = node["schema"]["fields"], set()
        for name, field in fields.items():
            key = field.get("serialization_alias", name)
            is_ambiguous = key in keys or (key != name and key in fields)
            if is_ambiguous or field.get("validation_alias", name) != key:
                raise _UnsupportedSchemaError
            keys.add(key)
        if node.get("config", {}).get("validate_by_alias") is False:
            raise _UnsupportedSchemaError
        statements = [
            *self._require_type(node["cls"]),
            *_require_true("not (value.__pydantic_extra__ or value.__pydantic_private__)"),
            f"if value.__pydantic_fields_set__ != {self._define_global(frozenset(fields))}:",
            "    result.has_unset_fields = True",
            *_require_true(f"len(fields := value.__dict__) == {len(fields)}"),
            *_count_items("fields"),
        ]
        for name, field in fields.items():
            statements.append(f"value = fields[{self._define_global(name)}]")
            statements += self._compile_node(field, depth + 1)
        return statements

    def _check_options(self, options: Schema) -> None:
        for key in options.keys() - _NEUTRAL_KEYS:
            if key in _CONSTRAINT_KEYS:
                self.has_constraints = True
            elif (key, options[key]) not in _NEUTRAL_OPTIONS:
                raise _UnsupportedSchemaError


def _indent_lines(statements: Statements) -> Statements:
    return [f"    {statement}" for statement in statements]


def _require_true(condition: str) -> Statements:
    return [f"if not ({condition}): return False"]


def _count_items(name: str) -> Statements:
    return [
        f"result.item_count += len({name})",
        *_require_true(f"result.item_count <= {MAX_ITEM_COUNT}"),
    ]


def _is_exact_datetime(value: datetime) -> bool:
    """Pydantic writes neither the fold nor a zone's name, and only the minutes of an offset."""
    zone = value.tzinfo
    is_utc = zone is UTC or (type(zone) is TzInfo and not zone.utcoffset(None))
    return (zone is None or is_utc) and not value.fold


_SCALAR_CHECKS: dict[str, tuple[type, Callable[[Any], bool] | None]] = {
    "bool": (bool, None),
    "date": (date, None),
    "uuid": (UUID, None),
    "int": (int, range(-(2**63), 2**63).__contains__),
    "float": (float, isfinite),
    "decimal": (Decimal, Decimal.is_finite),
    "datetime": (datetime, _is_exact_datetime),
}
