"""Checks that a decoded value equals the original and has the same types at every level.

`_check_value` defines the rules. `_match_columns` is a faster test that is tried first. It may
return False for values that match, and it does not report where two values differ.
"""

from array import array
from collections import deque
from collections.abc import Callable
from datetime import date, datetime, time
from decimal import Decimal
from itertools import chain
from types import NoneType
from typing import Any
from uuid import UUID

from perdure.shared.payloads.codec import columns, object_fields, scalars
from perdure.shared.payloads.codec.columns import Column
from perdure.shared.payloads.codec.errors import RoundTripError, ValuePath, format_value
from perdure.shared.payloads.codec.numbers import ExactNumber
from perdure.shared.payloads.codec.object_fields import get_fields, get_generic_origin
from perdure.shared.payloads.codec.registry import TYPES_BY_CLASS
from perdure.shared.payloads.codec.value_inspection import DICT_TYPES

_COMPARED_BY_EQUALITY = frozenset({str, int, bool, NoneType, bytes, date, UUID})
# For these types, `==` fails on NaN or ignores the sign of zero, trailing zeros, zone or fold.
_COMPARISON_KEYS: dict[type, Callable[[Any], object]] = {
    **dict.fromkeys((float, complex, Decimal), str),
    **dict.fromkeys((datetime, time), scalars.encode_time),
}


def check_round_trip(original: Any, decoded: Any) -> None:
    if not _match_columns([original], [decoded]):
        _check_value(original, decoded, ())


def _match_columns(original: Column, decoded: Column) -> bool:
    types = list(map(type, original))
    if types != list(map(type, decoded)):
        return False
    if _COMPARED_BY_EQUALITY.issuperset(types):
        return original == decoded
    if len(types) == 1:
        return _match_group(types[0], original, decoded)
    groups = columns.group_by_type(original, types)
    decoded_groups = columns.group_by_type(decoded, types)
    if groups is None or decoded_groups is None:
        return False
    return all(_match_group(cls, column, decoded_groups[cls]) for cls, column in groups.items())


def _match_group(cls: type, original: Column, decoded: Column) -> bool:
    """Compares two columns in which every value has the type `cls`."""
    if cls in _COMPARED_BY_EQUALITY:
        return original == decoded
    if cls is float:  # Comparing the bits is faster than formatting each float.
        return array("d", original).tobytes() == array("d", decoded).tobytes()
    if key := _COMPARISON_KEYS.get(cls):
        return list(map(key, original)) == list(map(key, decoded))
    if cls in (list, tuple, dict) and list(map(len, original)) != list(map(len, decoded)):
        return False
    contents = columns.split_columns(cls, original)
    if contents and (decoded_contents := columns.split_columns(cls, decoded)):
        return all(map(_match_columns, contents, decoded_contents, strict=True))
    try:
        for item, decoded_item in zip(original, decoded, strict=True):
            _check_value(item, decoded_item, ())
    except RoundTripError:
        return False
    return True


def _check_value(original: Any, decoded: Any, path: ValuePath) -> None:
    cls, decoded_cls = type(original), type(decoded)
    if cls is not decoded_cls and get_generic_origin(cls) is not get_generic_origin(decoded_cls):
        if cls in (int, ExactNumber) and decoded_cls is float and original == decoded:
            return  # The typing rules allow an int where the hint is float.
        problem = f"would come back as {decoded_cls.__name__}; make the hint and the value agree"
        raise RoundTripError.for_value(original, problem, path)
    if cls in _COMPARED_BY_EQUALITY:
        is_equal = original == decoded
    elif cls in TYPES_BY_CLASS:  # Its functions define its data, and `==` may be elementwise.
        is_equal = True
    elif key := _COMPARISON_KEYS.get(cls):
        is_equal = key(original) == key(decoded)
    elif isinstance(original, list | tuple | deque):
        is_equal = len(original) == len(decoded)
        is_equal &= cls is not deque or _match_attribute(original, decoded, "maxlen")
        for index, (item, other) in enumerate(zip(original, decoded, strict=False)):
            if type(item) not in (str, int) or type(item) is not type(other) or item != other:
                _check_value(item, other, (*path, f"[{index}]"))
    elif isinstance(original, DICT_TYPES):
        is_equal = len(original) == len(decoded)
        is_equal &= _match_attribute(original, decoded, "default_factory")
        _check_entries(original, decoded, path, "[{!r}]")
    elif isinstance(original, set | frozenset):
        is_equal = len(original) == len(decoded)
        if original != decoded or not {str, int}.issuperset(map(type, chain(original, decoded))):
            _check_entries(dict.fromkeys(original), dict.fromkeys(decoded), path, "[{!r}]")
    elif (fields := get_fields(original)) is not None:
        is_equal = True
        _check_entries(fields, get_fields(decoded) or {}, path, ".{}")
        _check_non_field_attributes(original, decoded, path)
    elif not _defines_equality(cls) and (attributes := getattr(original, "__dict__", None)):
        is_equal = True
        if original is not decoded:
            _check_entries(attributes, vars(decoded), path, ".{}")
    else:
        is_equal = original == decoded
        if isinstance(original, str) and original is not decoded:
            _check_non_field_attributes(original, decoded, path)
    if not is_equal:
        change = f"{format_value(original)}, which would come back as {format_value(decoded)}"
        raise RoundTripError(f"is {change}", path)


def _match_attribute(original: Any, decoded: Any, name: str) -> bool:
    return getattr(original, name, None) == getattr(decoded, name, None)


def _check_entries(original: Any, decoded: Any, path: ValuePath, segment_format: str) -> None:
    decoded_keys = {key: key for key in decoded}  # Equal keys can differ in type, as 1 and True do.
    for key, item in original.items():
        item_path = (*path, segment_format.format(key))
        if key not in decoded_keys:
            raise RoundTripError(f"holds {format_value(item)}, which would be lost", item_path)
        if type(key) is not str or type(decoded_keys[key]) is not str:
            _check_value(key, decoded_keys[key], item_path)
        _check_value(item, decoded[key], item_path)


def _check_non_field_attributes(original: Any, decoded: Any, path: ValuePath) -> None:
    if object_fields.is_model(original.__class__):
        if private := original.__pydantic_private__:
            _check_entries(private, decoded.__pydantic_private__ or {}, path, ".{}")
        return
    field_names = object_fields.get_field_names(original.__class__) or ()
    for name, item in object_fields.get_instance_attributes(original).items():
        item_path = (*path, f".{name}")
        if not hasattr(decoded, name):
            raise RoundTripError(f"holds {format_value(item)} outside any field", item_path)
        # Skips objects without `__eq__`, such as a lock that `__post_init__` creates again.
        if _defines_equality(type(item)) and name not in field_names:
            _check_value(item, getattr(decoded, name), item_path)


def _defines_equality(cls: type) -> bool:
    return any("__eq__" in vars(base) for base in cls.__mro__[:-1])
