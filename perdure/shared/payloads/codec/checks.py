"""Finds the checks in a core schema, and rewrites each so that its failure can be tolerated."""

import sys
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from pydantic_core import SchemaValidator, core_schema

from perdure.shared.payloads.codec.core_schemas import Schema
from perdure.shared.payloads.codec.scope import Tolerance

# Pydantic's own `context` argument is not used, because users' validators would see it.
current_tolerance: ContextVar[Tolerance | None] = ContextVar("current_tolerance")

_wrap_with_after = core_schema.no_info_after_validator_function


def get_check_names(node: Schema) -> list[str]:
    if "now_op" in node:
        return [f"{node['now_op']} {node['type']}"]
    functions = [_get_post_init(node), node["cls"].__init__ if node.get("custom_init") else None]
    if node.get("type", "").startswith("function-"):
        functions.append(node["function"]["function"])
    return [name for function in functions if (name := _get_function_name(function))]


def _get_function_name(function: Any) -> str | None:
    """Returns None for a function of pydantic or of the standard library."""
    while isinstance(function, partial):
        function = function.func
    name: str = getattr(function, "__qualname__", type(function).__qualname__)
    package = (getattr(function, "__module__", None) or "builtins").partition(".")[0]
    is_library = package in ("pydantic", "pydantic_core") or package in sys.stdlib_module_names
    reads_files = name.startswith("PathType.")  # as for `FilePath`
    return None if is_library and not reads_files else name


def _get_post_init(node: Schema) -> Any:
    if not node.get("post_init"):
        return None
    return getattr(node["cls"], "model_post_init" if node["type"] == "model" else "__post_init__")


def make_tolerant(node: Schema, _: Schema) -> Any:
    """A failed check that is tolerated leaves its input unchanged."""
    if node.get("type") == "union":
        return core_schema.no_info_wrap_validator_function(_prefer_valid_member, node)
    if not (names := get_check_names(node)):
        return node
    if "now_op" in node:
        compare_to_now = SchemaValidator(node).validate_python
        unconstrained = {key: item for key, item in node.items() if key != "now_op"}
        return _wrap_with_after(partial(_run_check, names[0], compare_to_now), unconstrained)
    if node["type"] in ("model", "dataclass"):
        return _make_class_tolerant(node, names)
    if node["type"] == "function-plain":
        return node  # Only the function can convert its input to the hinted type.
    run = _run_wrap_check if node["type"] == "function-wrap" else _run_check
    function = partial(run, names[0], node["function"]["function"])
    return {**node, "function": {**node["function"], "function": function}}


def _make_class_tolerant(node: Schema, names: list[str]) -> Any:
    tolerant = dict(node)
    if name := _get_function_name(post_init := _get_post_init(node)):
        if post_init.__code__.co_argcount > 1 and node["type"] == "dataclass":
            return node  # The values of its `InitVar` parameters are not stored.
        arguments = (None,) if node["type"] == "model" else ()

        def call_post_init(instance: Any) -> Any:
            post_init(instance, *arguments)
            return instance

        del tolerant["post_init"]
        check = partial(_run_check, name, call_post_init)
    if node.get("custom_init"):
        tolerant["custom_init"] = False
    result = _wrap_with_after(check, tolerant) if name else tolerant
    if not node.get("custom_init"):
        return result
    # A custom `__init__` calls the model's own validator, so it runs in full or not at all.
    without_init = _wrap_with_after(partial(_run_check, names[-1], _reject_value), result)
    return core_schema.union_schema([node, without_init], mode="left_to_right")


def _reject_value(value: Any) -> None:
    raise ValueError("its __init__ rejects it")


def _is_tolerated(name: str, value: Any) -> bool:
    tolerance = current_tolerance.get()
    return tolerance is not None and tolerance(name, value)


def _run_check(name: str, function: Callable[..., Any], value: Any, *info: Any) -> Any:
    try:
        return function(value, *info)
    except Exception:
        if _is_tolerated(name, value):
            return value
        raise


def _run_wrap_check(
    name: str, function: Callable[..., Any], value: Any, handler: Callable[[Any], Any], *info: Any
) -> Any:
    try:
        return function(value, handler, *info)
    except Exception:
        if _is_tolerated(name, converted := handler(value)):
            return converted
        raise


def _prefer_valid_member(value: Any, validate: Callable[[Any], Any]) -> Any:
    """Checks may be all that distinguishes the members of a union."""
    token = current_tolerance.set(None)
    try:
        with suppress(Exception):
            return validate(value)
    finally:
        current_tolerance.reset(token)
    return validate(value)
