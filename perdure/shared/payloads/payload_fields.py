"""Finds and replaces user data in the engine's records, using the declared types of the fields."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NamedTuple, get_args, get_type_hints

from msgspec import Struct
from msgspec.structs import replace

from perdure.shared.protocol.value_types import FailureInfo, Payload


class PayloadField(NamedTuple):
    value: str
    is_payload: bool  # False for a context, and for a failure's message or traceback
    reader_ids: tuple[str, ...]  # the id of the workflow that the record is addressed to, if any


def list_payload_fields(record: object) -> list[PayloadField]:
    fields: list[PayloadField] = []

    def collect_field(field: PayloadField) -> str:
        fields.append(field)
        return field.value

    _map_fields(record, collect_field)
    return fields


def replace_payload_fields[T](record: T, values: Iterable[str]) -> T:
    """Returns a copy with `values` in the order of `list_payload_fields`. Shares other parts."""
    remaining = iter(values)
    result: T = _map_fields(record, lambda _: next(remaining))
    return result


@cache
def _get_payload_field_names(cls: type[Struct]) -> set[str]:
    hints = get_type_hints(cls, include_extras=True)
    return {name for name, hint in hints.items() if hint is Payload or Payload in get_args(hint)}


def _map_fields(record: Any, transform: Callable[[PayloadField], str]) -> Any:
    if type(record) in (list, tuple):
        items = [_map_fields(item, transform) for item in record]
        is_unchanged = all(new is old for new, old in zip(items, record, strict=True))
        return record if is_unchanged else type(record)(items)
    if type(record) is dict:
        return {key: _map_fields(item, transform) for key, item in record.items()}
    if not isinstance(record, Struct):
        return record
    payload_names = _get_payload_field_names(type(record))
    changes = {}
    for name in record.__struct_fields__:
        old = new = getattr(record, name)
        if type(old) is not str:
            new = old and _map_fields(old, transform)
        elif name == "context":  # Runs inherit it from each other, so no run could own its blob.
            new = transform(PayloadField(old, False, ()))
        elif name in payload_names:
            workflow_id = getattr(record, "workflow_id", None)
            new = transform(PayloadField(old, True, (workflow_id,) if workflow_id else ()))
        elif old and name in ("message", "traceback") and type(record) is FailureInfo:
            new = transform(PayloadField(old, False, ()))
        if new is not old:
            changes[name] = new
    return replace(record, **changes) if changes else record
