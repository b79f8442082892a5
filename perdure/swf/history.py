"""Reads one page of a run's history."""

from contextlib import suppress
from typing import Annotated

from msgspec import Meta, Struct

from perdure.shared.protocol import events as engine
from perdure.shared.protocol import keys
from perdure.shared.protocol.limits import MAX_HISTORY_EVENTS
from perdure.shared.protocol.value_types import RunRef, RunSpec
from perdure.shared.storage.compressed_events import HistoryCodec, MissingAncestorError
from perdure.shared.storage.packed_history import read_history_entries
from perdure.swf.context import Context
from perdure.swf.conversions import to_swf_id
from perdure.swf.events import CHILD_EVENT_TYPES, format_event
from perdure.swf.faults import UnknownExecutionFault
from perdure.swf.model import Call, Json
from perdure.swf.paging import get_page_size

type EventId = Annotated[int, Meta(ge=1, le=2 * MAX_HISTORY_EVENTS)]


class EventRange(Struct, frozen=True, array_like=True):
    """An inclusive range of event ids. Page tokens hold it, so its field order is fixed."""

    first: EventId
    last: EventId


async def read_history_page(
    context: Context, run: RunRef, spec: RunSpec, unread: EventRange, call: Call
) -> tuple[list[Json], EventRange | None]:
    """Returns the next page of `unread`, and the range that is left after it."""
    page_size, reverse = get_page_size(call), call.get("reverseOrder", False)
    if reverse:
        page = EventRange(max(unread.first, unread.last - page_size + 1), unread.last)
        rest = EventRange(unread.first, page.first - 1)
    else:
        page = EventRange(unread.first, min(unread.last, unread.first + page_size - 1))
        rest = EventRange(page.last + 1, unread.last)
    events = await _read_events(context, run, [page])
    child_specs = await _read_child_specs(context, run, events)
    ordered = events[::-1] if reverse else events
    decoded = await context.session.payload_processor.decode_payloads(ordered, run.workflow_id)
    formatted = [format_event(event, spec, child_specs) for event in decoded]
    return formatted, rest if rest.first <= rest.last else None


async def _read_events(
    context: Context, run: RunRef, ranges: list[EventRange]
) -> list[engine.AnyEvent]:
    shard = await context.reader.get_shard_index(run.workflow_id)
    key = keys.build_history_key(run.workflow_id, run.run_id)
    reads = [(shard, key, ids.first - 1, ids.last) for ids in ranges]
    logs = await read_history_entries(context.reader.store, reads)
    if all(logs):
        expand_entry = HistoryCodec(context.reader.store, shard, key).expand_entry
        with suppress(MissingAncestorError):
            return [engine.decode_event(await expand_entry(entry)) for log in logs for entry in log]
    # The run was deleted after it was looked up.
    raise UnknownExecutionFault(to_swf_id(run.workflow_id), run.run_id)


async def _read_child_specs(
    context: Context, run: RunRef, events: list[engine.AnyEvent]
) -> dict[int, RunSpec]:
    """SWF repeats a child's type in each event. The engine stores it only in the initiating one."""
    earlier_ranges = {
        EventRange(event.initiated_event_id, event.initiated_event_id)
        for event in events
        if isinstance(event, CHILD_EVENT_TYPES) and event.initiated_event_id < events[0].id
    }
    earlier = await _read_events(context, run, list(earlier_ranges)) if earlier_ranges else []
    return {
        event.id: event.workflow
        for event in earlier + events
        if isinstance(event, engine.StartChildWorkflowExecutionInitiated)
    }
