"""The packed form of a closed run's history: one log entry, about a seventh of the size.

It is plain msgpack, which a Redis Lua script can read, and so its indexes start at 1:

    [shapes, values, rows]
    shape   [event type, field name, ...], each an index into NAMES or else a string
    values  the distinct field values, as they were encoded in the events
    row     [index of the shape, time since the previous event, index of each value, ...]

An event's id is its position. An unpacked entry is a map, so its first byte distinguishes it.
"""

import contextlib
from collections.abc import Sequence

import msgspec
from msgspec import Raw

from perdure.shared.storage.compressed_events import is_large_event
from perdure.shared.store import Store

FIRST_PACKED_FORMAT = 2
MAX_PACKED_HISTORY_BYTES = 64 * 1024  # before packing; reading one event unpacks all of them
MAX_PACKED_EVENTS = MAX_PACKED_HISTORY_BYTES // 32  # no event is smaller than 32 bytes

# Part of the stored format: names may only be appended, and only with a new format version.
NAMES = (
    *("WorkflowExecutionStarted", "WorkflowExecutionCompleted", "WorkflowExecutionFailed"),
    *("WorkflowExecutionContinuedAsNew", "WorkflowExecutionSignaled", "MarkerRecorded"),
    *("DecisionTaskScheduled", "DecisionTaskStarted", "DecisionTaskCompleted"),
    *("ActivityTaskScheduled", "ActivityTaskStarted", "ActivityTaskCompleted"),
    *("TimerStarted", "TimerFired", "WorkflowUpdateAccepted", "WorkflowUpdateCompleted"),
    *("StartChildWorkflowExecutionInitiated", "ChildWorkflowExecutionStarted"),
    *("ChildWorkflowExecutionCompleted", "decision_task_completed_event_id"),
    *("scheduled_event_id", "started_event_id", "initiated_event_id"),
    *("workflow_id", "run_id", "workflow", "rules", "input", "result", "failure", "parent"),
    *("identity", "build", "activity_id", "activity", "early_ms", "execution", "request_id"),
    *("signal_name", "timer_id", "start_to_fire_ms", "update_id", "marker_name", "details"),
)

type PackedHistory = tuple[list[list[int | str]], list[Raw], list[list[int]]]

_NAME_INDEXES = {name: index for index, name in enumerate(NAMES, 1)}
_CLOSING_EVENT_TYPES = {
    f"WorkflowExecution{ending}"
    for ending in ("Completed", "Failed", "Canceled", "ContinuedAsNew", "Terminated", "TimedOut")
}
_PACKED_PREFIX = b"\x93"
_encode = msgspec.msgpack.Encoder().encode
_decode_fields = msgspec.msgpack.Decoder(dict[str, Raw]).decode
_decode_packed = msgspec.msgpack.Decoder[PackedHistory](PackedHistory).decode


class _EventHeader(msgspec.Struct, gc=False):
    type: str
    time_ms: int


_decode_header = msgspec.msgpack.Decoder(_EventHeader).decode


async def read_history_entries(
    store: Store, ranges: Sequence[tuple[int, str, int, int]]
) -> list[list[bytes]]:
    """Like `Store.logs`, but returns one entry per event even if a history is packed."""
    logs = await store.logs(ranges)
    if indexes := [index for index, log in enumerate(logs) if not log and ranges[index][2]]:
        heads = await store.logs([(*ranges[index][:2], 0, 1) for index in indexes])
        for index, head in zip(indexes, heads, strict=True):
            logs[index] = list(filter(is_packed, head))
    for index, log in enumerate(logs):
        if log and is_packed(log[0]):
            # A corrupt entry fails when its reader decodes it, which affects no other history.
            with contextlib.suppress(ValueError, LookupError):
                logs[index] = unpack_history(log[0], *ranges[index][2:])
    return logs


def can_pack(entries: list[bytes]) -> bool:
    """Whether `entries` are the whole history of a closed run, unpacked and within the limit."""
    if not entries or sum(map(len, entries)) > MAX_PACKED_HISTORY_BYTES or is_packed(entries[0]):
        return False
    if any(map(is_large_event, entries)):  # a delta's ancestors are read by position in the log
        return False
    return _decode_header(entries[-1]).type in _CLOSING_EVENT_TYPES


def is_packed(entry: bytes) -> bool:
    return entry.startswith(_PACKED_PREFIX)


def pack_history(entries: list[bytes]) -> bytes:
    shapes: dict[tuple[str, ...], int] = {}
    values: dict[bytes, int] = {}
    rows, previous_ms = [], 0
    for entry in entries:
        header, fields = _decode_header(entry), _decode_fields(entry)
        del fields["type"], fields["id"], fields["time_ms"]
        shape_index = shapes.setdefault((header.type, *fields), len(shapes) + 1)
        row, previous_ms = [shape_index, header.time_ms - previous_ms], header.time_ms
        for value in fields.values():
            row.append(values.setdefault(bytes(value), len(values) + 1))
        rows.append(row)
    indexed_shapes = [[_NAME_INDEXES.get(name, name) for name in shape] for shape in shapes]
    return _encode((indexed_shapes, list(map(Raw, values)), rows))


def unpack_history(packed: bytes, start: int, stop: int) -> list[bytes]:
    """Returns the slice `[start:stop]` of the entries that were packed."""
    indexed_shapes, values, rows = _decode_packed(packed)
    shapes = [[n if isinstance(n, str) else NAMES[n - 1] for n in s] for s in indexed_shapes]
    entries, time_ms = [], sum(row[1] for row in rows[:start])
    for event_id, (shape_index, elapsed_ms, *indexes) in enumerate(rows[start:stop], start + 1):
        (event_type, *names), time_ms = shapes[shape_index - 1], time_ms + elapsed_ms
        fields = {name: values[index - 1] for name, index in zip(names, indexes, strict=True)}
        entries.append(_encode({"type": event_type, "id": event_id, "time_ms": time_ms, **fields}))
    return entries
