"""Recognizes a value that msgspec can write unchanged, with a few C loops for each depth.

It answers only "certainly" or "unknown". In the second case `value_inspection` and a round trip
decide, and report any error.
"""

from gc import get_referents
from itertools import groupby, islice
from math import isfinite
from types import NoneType
from typing import Any, Union, get_args, get_origin

from perdure.shared.payloads.codec.columns import MIN_LENGTH, Column
from perdure.shared.payloads.codec.value_inspection import TYPE_TAG_KEY
from perdure.shared.protocol.limits import MAX_MESSAGE_BYTES, MAX_PAYLOAD_DEPTH

type TypesByDepth = list[frozenset[type]]  # any type of JSON is allowed past its end

JSON_TYPES: frozenset[type] = frozenset({dict, list, str, int, float, bool, NoneType})
# An item is visited once for each reference to it, so a cycle or much sharing reaches this limit.
MAX_ITEM_COUNT = 1024 * 1024
MAX_TEXT_LENGTH = MAX_MESSAGE_BYTES // 2
MIN_ROW_COUNT = 8
MIN_INTEGER = -(10**4299) + 1  # msgspec writes an integer with one more digit, but cannot read it


def list_types_by_depth(hint: Any) -> TypesByDepth:
    """A value that has only these types satisfies the plain `hint`, and is not converted by it."""
    origin, arguments = get_origin(hint), get_args(hint)
    if hint is Any:
        return []
    if origin is None:
        return [frozenset({NoneType if hint is None else hint})]
    if origin is not Union:
        return [frozenset({origin}), *list_types_by_depth(arguments[-1] if arguments else Any)]
    members = [list_types_by_depth(argument) for argument in arguments]
    if not all(members):
        return []
    # An item's container is not tracked, so the item must satisfy every member that has items.
    item_types = [
        JSON_TYPES.intersection(*(member[depth] for member in members if depth < len(member)))
        for depth in range(1, max(map(len, members)))
    ]
    return [frozenset().union(*(member[0] for member in members)), *item_types]


def is_plain_value(value: Any, types_by_depth: TypesByDepth) -> bool:
    """If True, `value` has only the allowed types, is within the limits, and needs no tag."""
    items: Column = [value]
    parent_count, total_item_count, text_length = 1, 0, 0
    for depth in range(MAX_PAYLOAD_DEPTH):
        allowed = types_by_depth[depth] if depth < len(types_by_depth) else JSON_TYPES
        dicts: Column = []
        parents: Column = []
        if len(items) >= MIN_LENGTH:
            columns, items = _split_rows(items, parent_count)
            for column in columns:
                if (cls := type(column[0])) not in allowed:
                    return False
                if cls is str:
                    text_length += sum(map(len, column))
                elif cls is dict:
                    dicts += column
                elif cls is list:
                    parents += column
                elif (cls is int and min(column) < MIN_INTEGER) or (
                    cls is float and not isfinite(sum(column))
                ):
                    return False
        for item in items:
            if (cls := type(item)) not in allowed:
                return False
            if cls is str:
                text_length += len(item)
            elif cls is dict:
                dicts.append(item)
            elif cls is list:
                parents.append(item)
            elif (cls is int and item < MIN_INTEGER) or (cls is float and not isfinite(item)):
                return False
        if not (parents := parents + dicts):
            return text_length < MAX_TEXT_LENGTH
        item_count = sum(map(len, parents))
        if (total_item_count := total_item_count + item_count) > MAX_ITEM_COUNT:
            return False
        max_key_length = 0
        for key in dicts[0] if len(dicts) == 1 else set().union(*dicts):
            if type(key) is not str or key == TYPE_TAG_KEY:
                return False
            if len(key) > max_key_length:
                max_key_length = len(key)
        text_length += max_key_length * item_count
        # This returns a dict's keys too unless all are exactly `str`, which the count detects.
        items, parent_count = get_referents(*parents), len(parents)
        if len(items) != item_count:
            return False
    return False


def _split_rows(items: Column, row_count: int) -> tuple[list[Column], Column]:
    """Returns the columns that have one type each, and the other items."""
    if _has_one_type(items):
        return [items], []
    if row_count < MIN_ROW_COUNT or len(items) % row_count:
        return [], items
    width, columns, others = len(items) // row_count, [], []
    for index in range(width):
        if _has_one_type(column := items[index::width]):
            columns.append(column)
        else:
            others += column
    return columns, others


def _has_one_type(items: Column) -> bool:
    return next(islice(groupby(items, type), 1, None), None) is None
