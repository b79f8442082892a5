"""Validates a value against a hint, under the rules of a `DecodeScope`.

Each validator here is built from a rewritten copy of the hint's core schema. The usual payload has
exactly the fields of its classes and passes every check, and takes one pass through a validator
that requires that.
"""

from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any

from pydantic_core import SchemaValidator, core_schema

from perdure.shared.payloads.codec import checks, core_schemas, hints
from perdure.shared.payloads.codec.class_fields import (
    CONSTANT_FACTORIES,
    DeclaredField,
    UnknownField,
)
from perdure.shared.payloads.codec.core_schemas import FIELD_LIST_TYPES, Rewriter, Schema
from perdure.shared.payloads.codec.registry import TYPES_BY_CLASS, RegisteredType
from perdure.shared.payloads.codec.scope import DecodeScope

type Validate = Callable[..., Any]  # receives a `SchemaValidator`, and optionally `strict`

_reporting_scope: ContextVar[DecodeScope] = ContextVar("reporting_scope")


class HintValidator:
    def __init__(self, hint: Any) -> None:
        self.adapter = hints.create_type_adapter(hint)
        self.nodes = core_schemas.list_nodes(dict(self.adapter.core_schema))
        self.check_names = sorted(
            {name for node, _ in self.nodes for name in checks.get_check_names(node)}
        )
        self._has_classes = any(node.get("type") in FIELD_LIST_TYPES for node, _ in self.nodes)
        has_conversions = any(_is_convertible_node(node) for node, _ in self.nodes)
        self._base_rewriters = (_add_conversion,) if has_conversions else ()
        self._validators: dict[tuple[Rewriter, ...], SchemaValidator] = {}
        self._default_validator = (
            self._get_validator() if has_conversions else self.adapter.validator
        )

    @cached_property
    def declared_fields(self) -> list[DeclaredField]:
        return [field for pair in self.nodes for field in core_schemas.iter_declared_fields(*pair)]

    @cached_property
    def _has_exact_pass(self) -> bool:
        """False if the schema could turn the error for an unknown field into another value."""
        return not any(_can_hide_unknown_field(node) for node, _ in self.nodes)

    def run(self, validate: Validate, scope: DecodeScope | None) -> Any:
        if scope is None or not (self.check_names or (self._has_classes and scope.drops_unknown)):
            return validate(self._default_validator)
        if self.check_names:
            scope.has_checks = True
            scope.has_new_checks |= not set(self.check_names).issubset(scope.passed_checks)
        if self._has_exact_pass:
            try:
                return validate(self._get_validator(_require_exact_fields))
            except Exception:  # A check that reads outside state can raise any type.
                pass
        scope_token = _reporting_scope.set(scope)
        tolerance_token = checks.current_tolerance.set(scope.is_tolerated)
        try:
            return self._run_inexact(validate, scope)
        finally:
            _reporting_scope.reset(scope_token)
            checks.current_tolerance.reset(tolerance_token)

    def _run_inexact(self, validate: Validate, scope: DecodeScope) -> Any:
        # Tolerant and reporting passes convert JSON to Python objects, which `strict` rejects.
        is_tolerant = bool(self.check_names and (scope.tolerance or scope.passed_checks))
        tolerant = [checks.make_tolerant] if is_tolerant else []
        if is_tolerant and self._has_exact_pass:
            # Before any pass that drops fields, which could select another member of a union.
            with suppress(Exception):
                return validate(self._get_validator(_require_exact_fields, *tolerant), strict=False)
        if scope.drops_unknown:
            with suppress(Exception):
                validate(self._get_validator(_skip_init, *tolerant, _add_reporting), strict=False)
        ignoring = [_ignore_unknown_fields] if scope.drops_unknown else []
        if not (ignoring or tolerant):
            return validate(self._default_validator)
        with suppress(Exception):
            return validate(self._default_validator)
        return validate(
            self._get_validator(*ignoring, *tolerant), strict=False if tolerant else None
        )

    def _get_validator(self, *rewriters: Rewriter) -> SchemaValidator:
        if (validator := self._validators.get(rewriters)) is None:
            schema = dict(self.adapter.core_schema)
            validator = self._validators[rewriters] = core_schemas.build_validator(
                schema, *rewriters, *self._base_rewriters
            )
        return validator


def _is_convertible_node(node: Schema) -> bool:
    is_instance = node.get("type") == "is-instance"
    return is_instance and (
        node["cls"] in TYPES_BY_CLASS or str in getattr(node["cls"], "__mro__", ())
    )


def _add_conversion(node: Schema, owner: Schema) -> Any:
    """Accepts plain JSON, as from the command line, for a registered type or a `str` subclass."""
    if not _is_convertible_node(node):
        return node
    if registered := TYPES_BY_CLASS.get(node["cls"]):
        lax: Any = core_schema.no_info_plain_validator_function(partial(_parse_value, registered))
    else:
        convert = core_schema.no_info_after_validator_function(
            partial(str.__new__, node["cls"]), core_schema.str_schema()
        )
        lax = core_schema.union_schema([node, convert], mode="left_to_right")
    return core_schema.lax_or_strict_schema(lax, node)


def _parse_value(registered: RegisteredType, data: Any) -> Any:
    """Raises `ValueError`, so that a union tries its next member."""
    try:
        value = data if isinstance(data, registered.cls) else registered.parse(data)
    except Exception as error:
        raise ValueError(f"parsing it as {registered.name!r} raised {error!r:.100}") from None
    if not isinstance(value, registered.cls):
        raise ValueError(f"parsing it as {registered.name!r} returned a {type(value).__name__}")
    return value


def _can_hide_unknown_field(node: Schema) -> bool:
    if node.get("type") == "union":  # as in `Order | dict[str, Any]`
        nodes = core_schemas.list_nodes(node)
        types = {child.get("type") for child, owner in nodes if not owner}
        has_class = "definition-ref" in types or any(owner for _, owner in nodes)
        return has_class and not types.isdisjoint(("dict", "any"))
    if node.get("type") == "function-wrap":
        return bool(checks.get_check_names(node))
    return bool(node.get("custom_init")) or node.get("on_error", "raise") != "raise"


def _set_extra_behavior(behavior: str, node: Schema, owner: Schema) -> Schema:
    has_keys = node.get("type") in FIELD_LIST_TYPES and node["type"] != "named-tuple"
    if has_keys and core_schemas.get_extra_behavior(node, owner) != "allow":
        return {**node, "extra_behavior": behavior}
    return node


def _require_exact_fields(node: Schema, owner: Schema) -> Schema:
    """Forbids unknown fields, and requires those whose default is not constant."""
    if node.get("type") == "default" and node.get("default_factory") not in (
        None,
        *CONSTANT_FACTORIES,
    ):
        return {**node, "default_factory": _reject_omission}
    return _set_extra_behavior("forbid", node, owner)


def _reject_omission(*validated_data: Any) -> None:
    raise LookupError("the payload omits a field whose default is not constant")


def _ignore_unknown_fields(node: Schema, owner: Schema) -> Any:
    if node.get("custom_init") and core_schemas.get_extra_behavior({}, node) == "forbid":
        nodes = [pair for pair in core_schemas.list_nodes(node) if pair[1]["cls"] is node["cls"]]
        fields = [field for pair in nodes for field in core_schemas.iter_declared_fields(*pair)]
        keys = {key for field in fields for key in field.keys}
        return core_schema.no_info_before_validator_function(partial(_select_keys, keys), node)
    return _set_extra_behavior("ignore", node, owner)


def _select_keys(keys: set[str], data: Any) -> Any:
    return {key: data[key] for key in data if key in keys} if isinstance(data, dict) else data


def _skip_init(node: Schema, _: Schema) -> Schema:
    """A model's custom `__init__` calls the model's own validator."""
    return {**node, "custom_init": False} if node.get("custom_init") else node


def _add_reporting(node: Schema, owner: Schema) -> Any:
    if node.get("type") == "union":
        choices = [
            core_schema.no_info_wrap_validator_function(
                _try_choice, choice[0] if type(choice) is tuple else choice
            )
            for choice in node["choices"]
        ]
        union = {**node, "choices": choices}
        return core_schema.no_info_after_validator_function(_commit_choice, union)
    if node.get("type") not in FIELD_LIST_TYPES or "cls" not in owner:
        return node
    fields = list(core_schemas.iter_declared_fields(node, owner))
    keys = {key for field in fields for key in field.keys}
    behavior = core_schemas.get_extra_behavior(node, owner)
    cls, is_tuple = owner["cls"], node["type"] == "named-tuple"

    def report_fields(data: Any) -> Any:
        is_array = is_tuple and isinstance(data, list | tuple)
        items = {str(index): item for index, item in enumerate(data)} if is_array else data
        if not isinstance(items, dict):
            return data
        scope = _reporting_scope.get()
        for key, value in items.items():
            if key not in keys and behavior != "allow":
                scope.unknown.append(UnknownField(cls, str(key), value, behavior == "forbid"))
        for field in fields:
            if field.has_varying_default and items.keys().isdisjoint(field.keys):
                scope.defaulted_keys.update(field.keys)
        return data[: len(fields)] if is_array else data

    ignoring_node = _set_extra_behavior("ignore", node, owner)
    return core_schema.no_info_before_validator_function(report_fields, ignoring_node)


def _try_choice(data: Any, validate: Callable[[Any], Any]) -> tuple[Any, DecodeScope]:
    """A union tries several members, and only the fields of the one that it selects count."""
    token = _reporting_scope.set(scope := DecodeScope())
    try:
        return validate(data), scope
    finally:
        _reporting_scope.reset(token)


def _commit_choice(choice: tuple[Any, DecodeScope]) -> Any:
    (value, found), scope = choice, _reporting_scope.get()
    scope.unknown += found.unknown
    scope.defaulted_keys |= found.defaulted_keys
    return value
