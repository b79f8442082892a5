"""Converts events to readable JSON, from which they can be rebuilt exactly.

A payload is shown as its decoded value. If encoding that value would not reproduce the stored
text, as for an SWF payload that is not JSON, the text is exported in an additional field.
"""

import json
from collections.abc import Callable
from typing import Any

import msgspec

from perdure.shared.payloads.codec import to_plain
from perdure.shared.protocol.events import AnyEvent

PAYLOAD_FIELDS = ("input", "result", "details", "control", "execution_context")
RAW_TEXT_SUFFIX = "_text"

type _Fields = dict[str, Any]


def event_to_json(event: AnyEvent) -> dict[str, Any]:
    time = event.time.isoformat(timespec="milliseconds").replace("+00:00", "Z")
    fields = _map_records(msgspec.to_builtins(event), _decode_payloads)
    return {"id": event.id, "time": time, "type": event.type, **fields}


def event_from_json(exported: dict[str, Any]) -> AnyEvent:
    """Raises `ValueError` if `exported` is not an output of `event_to_json`."""
    try:
        event: AnyEvent = msgspec.convert(_map_records(exported, _encode_payloads), AnyEvent)
    except msgspec.ValidationError as error:
        raise ValueError(f"not an exported event: {error}") from None
    return event


def _map_records(value: Any, convert: Callable[[_Fields], _Fields]) -> Any:
    """Applies `convert` to an event and its nested records, but not to a payload's contents."""
    if isinstance(value, list | tuple):
        return [_map_records(item, convert) for item in value]
    if not isinstance(value, dict):
        return value
    fields = {
        name: field if name in PAYLOAD_FIELDS else _map_records(field, convert)
        for name, field in value.items()
    }
    return convert(fields)


def _to_json_text(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def _decode_payloads(fields: _Fields) -> _Fields:
    for name in PAYLOAD_FIELDS:
        if (payload := fields.get(name)) is not None:
            fields[name] = to_plain(payload)
            if _to_json_text(fields[name]) != payload:
                fields[name + RAW_TEXT_SUFFIX] = payload
    return fields


def _encode_payloads(fields: _Fields) -> _Fields:
    for name in PAYLOAD_FIELDS:
        if name in fields:
            fields[name] = fields.pop(name + RAW_TEXT_SUFFIX, _to_json_text(fields[name]))
    return fields
