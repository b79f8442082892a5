"""An envelope that lists the unset fields of pydantic models, around a payload with all fields.

In `{"$py": "unset", "fields": {".lines": [["note"], []]}, "value": ...}`, each key of "fields" is
a path of field names. It maps to one list of unset fields for each model at that path, in order,
or to a single list if all the lists are equal. An optional key, "passed", lists the checks that the
value passed in its sender (see `scope`).
"""

from collections import deque
from collections.abc import Container, Iterable, Sequence
from functools import lru_cache
from itertools import cycle, groupby
from typing import Any

import msgspec

from perdure.shared.payloads.codec.columns import Column, split_columns
from perdure.shared.payloads.codec.object_fields import get_field_names, get_fields, is_model
from perdure.shared.payloads.codec.value_inspection import DICT_TYPES, QUOTED_TAG_KEY

type UnsetFields = dict[str, list[tuple[str, ...]]]

QUOTED_PASSED_KEY = '"passed"'
_ENVELOPE_PREFIX = f'{{{QUOTED_TAG_KEY}:"unset","fields":'
_COLLECTION_TYPES: tuple[type, ...] = (list, tuple, deque, set, frozenset, *DICT_TYPES)


class DecodedFieldSet(set[str]):
    """The fields that the sender set. The others have stored values, not local defaults."""

    __slots__ = ()


class Envelope(msgspec.Struct, frozen=True):
    fields: UnsetFields
    value: msgspec.Raw
    passed: tuple[str, ...] = ()


_decode_envelope = msgspec.json.Decoder(Envelope).decode
_NO_ENVELOPE = Envelope({}, msgspec.Raw())


def list_unset_fields(value: Any) -> UnsetFields:
    unset_fields: UnsetFields = {}
    for path, models in _collect_models([value], "", None, {}).items():
        names = [
            _list_unset_names(model.__class__, frozenset(model.__pydantic_fields_set__))
            for model in models
        ]
        if any(names):
            unset_fields[path] = names[:1] if names.count(names[0]) == len(names) else names
    return unset_fields


def add_envelope(payload: str, unset_fields: UnsetFields, passed_checks: Sequence[str] = ()) -> str:
    if not unset_fields and not passed_checks:
        return payload
    header = msgspec.json.encode(unset_fields).decode()
    if passed_checks:
        header += f",{QUOTED_PASSED_KEY}:{msgspec.json.encode(passed_checks).decode()}"
    return f'{_ENVELOPE_PREFIX}{header},"value":{payload}}}'


def split_envelope(payload: str) -> tuple[str, Envelope]:
    """Returns the payload without its envelope, and the envelope or an empty one."""
    if payload.startswith(_ENVELOPE_PREFIX):
        try:
            envelope = _decode_envelope(payload)
            return str(envelope.value, "utf-8"), envelope
        except ValueError, msgspec.MsgspecError, RecursionError:
            pass  # Decoding the payload reports the error.
    return payload, _NO_ENVELOPE


def restore_unset_fields(value: Any, unset_fields: UnsetFields) -> Any:
    """Updates `model_fields_set` of each model in `value`, and returns `value`."""
    path_prefixes = set()
    for path in unset_fields:
        while path and path not in path_prefixes:
            path_prefixes.add(path)
            path = path.rpartition(".")[0]
    for path, models in _collect_models([value], "", path_prefixes, {}).items():
        name_lists = unset_fields.get(path, ())
        if len(name_lists) in (1, len(models)):  # Otherwise the types changed after encoding.
            for model, names in zip(models, cycle(name_lists)):
                field_set = DecodedFieldSet(model.__pydantic_fields_set__)
                field_set.difference_update(names)
                object.__setattr__(model, "__pydantic_fields_set__", field_set)
    return value


@lru_cache(maxsize=4096)
def _list_unset_names(cls: type, set_fields: frozenset[str]) -> tuple[str, ...]:
    return tuple(name for name in get_field_names(cls) or () if name not in set_fields)


@lru_cache(maxsize=4096)
def _is_container(cls: type) -> bool:
    return get_field_names(cls) is not None or issubclass(cls, _COLLECTION_TYPES)


def _collect_models(
    values: Column, path: str, allowed_paths: Container[str] | None, models: dict[str, Column]
) -> dict[str, Column]:
    """Adds the models in `values` to `models`, by path, and returns `models`.

    Visits only `allowed_paths`, unless it is None. The traversal order is part of the format.
    """
    cls: Any
    for cls, group in groupby(values, type):
        if _is_container(cls):
            column = list(group)
            if is_model(cls):
                models.setdefault(path, []).extend(column)
            if allowed_paths is None or allowed_paths or get_field_names(cls) is None:
                for segment, items in _list_contents(cls, column):
                    if not segment or allowed_paths is None or path + segment in allowed_paths:
                        _collect_models(items, path + segment, allowed_paths, models)
    return models


def _list_contents(cls: type, values: Column) -> Iterable[tuple[str, Column]]:
    """Returns the items of `values` by path segment. A collection's items have an empty segment."""
    names = get_field_names(cls)
    if issubclass(cls, DICT_TYPES):
        keys = [key for value in values for key in value]
        return (".[key]", keys), ("", [item for value in values for item in value.values()])
    if issubclass(cls, set | frozenset):
        nested = ([item for item in value if _is_container(item.__class__)] for value in values)
        return [("", sorted(items, key=repr)) for items in nested]
    if names is None:
        return [("", [item for value in values for item in value])]
    if len(values) > 1 and (field_columns := split_columns(cls, values)):
        return [(f".{name}", column) for name, column in zip(names, field_columns, strict=True)]
    return [
        (f".{name}", [item])
        for value in values
        for name, item in (get_fields(value) or {}).items()
        if _is_container(item.__class__)
    ]
