"""Splits many values of one type into columns, so that C loops traverse long collections."""

from collections.abc import Iterable
from functools import reduce
from itertools import chain, compress, repeat
from operator import attrgetter, iadd, is_, itemgetter
from typing import Any

from perdure.shared.payloads.codec.object_fields import get_field_names, is_model

type Column = list[Any]

MIN_LENGTH = 32  # A shorter collection is faster to traverse item by item.
MAX_TYPE_COUNT = 16  # Grouping takes one pass over the values for each type.

_get_dict = attrgetter("__dict__")
_get_extra_and_private = attrgetter("__pydantic_extra__", "__pydantic_private__")


def group_by_type(values: Column, types: list[type]) -> dict[type, Column] | None:
    """`types` has the type of each value. Returns None if over `MAX_TYPE_COUNT` are distinct."""
    if types and types.count(types[0]) == len(types):
        return {types[0]: values}
    distinct_types = dict.fromkeys(types)
    if len(distinct_types) > MAX_TYPE_COUNT:
        return None
    return {cls: list(compress(values, map(is_, types, repeat(cls)))) for cls in distinct_types}


def split_columns(cls: Any, values: Column) -> list[Column] | None:
    """Returns the contents of `values` as [items], as [keys, values], or as one column per field.

    Returns None for any other `cls`, or if an instance has a missing or an extra attribute.
    """
    if cls is list or cls is tuple:
        return [_concatenate_items(values)]
    if cls is dict:
        return [_concatenate_items(values), _concatenate_items(map(dict.values, values))]
    if (names := get_field_names(cls)) is None:
        return None
    try:
        if is_model(cls):
            if any(chain.from_iterable(map(_get_extra_and_private, values))):
                return None
            dicts = list(map(_get_dict, values))
            return [list(map(itemgetter(name), dicts)) for name in names]
        if not issubclass(cls, Iterable):
            if cls.__dictoffset__ and set(_concatenate_items(map(_get_dict, values))) - {*names}:
                return None
            return [list(map(attrgetter(name), values)) for name in names]
    except AttributeError, KeyError:
        pass
    return None


def _concatenate_items(collections: Iterable[Iterable[Any]]) -> Column:
    return reduce(iadd, collections, [])
