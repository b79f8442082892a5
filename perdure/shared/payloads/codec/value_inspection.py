"""Checks a value's size and depth before it is encoded."""

import builtins
from collections import deque
from collections.abc import Collection
from math import isfinite
from types import NoneType
from typing import Any

from perdure.shared.payloads.codec import columns
from perdure.shared.payloads.codec.errors import TOO_DEEP, TOO_LARGE, RoundTripError
from perdure.shared.payloads.codec.numbers import ExactNumber
from perdure.shared.payloads.codec.object_fields import get_fields, is_model
from perdure.shared.payloads.codec.registry import TYPES_BY_CLASS
from perdure.shared.protocol.limits import MAX_MESSAGE_BYTES, MAX_PAYLOAD_DEPTH

TYPE_TAG_KEY = "$py"
QUOTED_TAG_KEY = f'"{TYPE_TAG_KEY}"'
QUOTED_CLASS_KEY = '"class":'  # in a tag that names a class
# Python 3.15 adds frozendict, which is not a subclass of dict.
DICT_TYPES: tuple[type[dict[Any, Any]], ...] = (dict, getattr(builtins, "frozendict", dict))


def has_tags(payload: str) -> bool:
    """A search for one character is many times faster, and most payloads have no "$"."""
    return "$" in payload and QUOTED_TAG_KEY in payload


def _are_plain_keys(keys: Collection[Any]) -> bool:
    return {str}.issuperset(map(type, keys)) and TYPE_TAG_KEY not in keys


class ValueInspector:
    """Raises `RoundTripError` if a value is too large or too deep, and records what it contains.

    Each method returns a lower bound on the size as JSON. Sizes of containers are cached, so the
    time is proportional to the value's size in memory even if it has many references to one item.
    """

    __slots__ = (
        "_column_ids",
        "_leaf_types",
        "_sizes",
        "has_models",
        "has_registered",
        "has_sets",
        "is_plain",
    )

    def __init__(self, value: Any) -> None:
        self.is_plain = True  # The value has only JSON's own types.
        self.has_sets = self.has_models = self.has_registered = False
        self._sizes: dict[tuple[int, int], int] = {}  # by id and depth
        # Types that contain no other values, and that can no longer change `is_plain`.
        self._leaf_types: set[type] = {int, bool, NoneType, ExactNumber}
        self._column_ids: set[int] = set()  # containers measured in a column, so not in `_sizes`
        self._measure_items((value,), 0)

    def _measure_items(self, values: Collection[Any], depth: int) -> int:
        if len(values) >= columns.MIN_LENGTH and (
            groups := columns.group_by_type([*values], [*map(type, values)])
        ):
            size = sum(self._measure_column(cls, column, depth) for cls, column in groups.items())
        else:
            size = self._measure_individually(values, depth)
        if size > MAX_MESSAGE_BYTES:
            raise RoundTripError(TOO_LARGE)
        return size

    def _measure_column(self, cls: type, values: columns.Column, depth: int) -> int:
        size = 2 * len(values)
        if cls is str:
            return size + sum(map(len, values))
        if cls is float:
            self.is_plain &= all(map(isfinite, values))
            return size
        if cls in self._leaf_types:
            return size
        previous_count = len(self._column_ids)
        self._column_ids.update(map(id, values))
        has_repeats = len(self._column_ids) - previous_count < len(values)
        can_split = not has_repeats and depth < MAX_PAYLOAD_DEPTH and cls not in TYPES_BY_CLASS
        if not can_split or not (contents := columns.split_columns(cls, values)):
            return self._measure_individually(values, depth)
        if cls is not list and not (cls is dict and _are_plain_keys(contents[0])):
            self.is_plain = False
            self.has_models |= is_model(cls)
        return size + sum(self._measure_items(column, depth + 1) for column in contents)

    def _measure_individually(self, values: Collection[Any], depth: int) -> int:
        size = 0
        for value in values:
            cls = type(value)
            if cls is str:
                size += len(value) + 2
            elif cls in self._leaf_types or (cls is float and isfinite(value)):
                size += 2
            elif cls is float:
                size += 2
                self.is_plain = False
            else:
                size += self._measure_object(value, depth + 1)
        return size

    def _measure_object(self, value: Any, depth: int) -> int:
        key = (id(value), depth)
        if (size := self._sizes.get(key)) is not None:
            return size
        items: Collection[Any] = value
        if type(value) is dict:
            items = [*value, *value.values()]
            self.is_plain &= _are_plain_keys(value)
        elif type(value) is not list:
            self.is_plain = False
            if type(value) in TYPES_BY_CLASS:
                self.has_registered = True
                return 2
            if isinstance(value, DICT_TYPES):
                items = [*value, *value.values()]
            elif isinstance(value, set | frozenset):
                self.has_sets = True
            elif (fields := get_fields(value)) is not None:
                items = fields.values()
                self.has_models |= is_model(value.__class__)
            elif isinstance(value, bytes | bytearray):
                return len(value)
            elif not isinstance(value, list | tuple | deque):
                self._leaf_types.add(type(value))
                return 2
        if depth > MAX_PAYLOAD_DEPTH:
            raise RoundTripError(TOO_DEEP)
        size = self._sizes[key] = 2 + self._measure_items(items, depth)
        return size
