"""Reads the fields of pydantic models, dataclasses and named tuples without importing pydantic."""

import dataclasses
from functools import cached_property, lru_cache
from typing import Any


@lru_cache(maxsize=4096)
def is_model(cls: type) -> bool:
    return hasattr(cls, "__pydantic_fields_set__")


def get_generic_origin(cls: Any) -> Any:
    """Returns `Page` for the generic model `Page[int]`, and any other class unchanged."""
    return getattr(cls, "__pydantic_generic_metadata__", {}).get("origin") or cls


@lru_cache(maxsize=4096)
def get_field_names(cls: Any) -> tuple[str, ...] | None:
    """Returns None unless `cls` is a model or a dataclass."""
    if is_model(cls):
        return tuple(cls.__pydantic_fields__)
    if dataclasses.is_dataclass(cls):
        return tuple(field.name for field in dataclasses.fields(cls))
    return None


def get_fields(value: Any) -> dict[str, Any] | None:
    """Returns None unless `value` is a model, a dataclass or a named tuple."""
    cls: type = type(value)
    if (names := get_field_names(cls)) is not None:
        if not is_model(cls):
            return {name: getattr(value, name) for name in names if hasattr(value, name)}
        attributes = value.__dict__
        declared = {name: attributes[name] for name in names if name in attributes}
        return declared | value.__pydantic_extra__ if value.__pydantic_extra__ else declared
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    return None


def get_instance_attributes(value: Any) -> dict[str, Any]:
    """Returns the `__dict__` of `value` without cached properties and typing's own entry."""
    return {
        name: item
        for name, item in getattr(value, "__dict__", {}).items()
        if not isinstance(getattr(type(value), name, None), cached_property)
        and name != "__orig_class__"
    }
