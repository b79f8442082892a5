"""Reads the deduplication records that a batch needs, which are never cached."""

from collections.abc import Iterable, Iterator

import msgspec

from perdure.coordinator.internal_messages import ExpireRecord, Input, PrefetchedFork
from perdure.coordinator.rules.deduplication import get_rejection_record_id
from perdure.coordinator.state.cache import CacheEntry
from perdure.coordinator.state.loading import try_decode_items
from perdure.shared.protocol import keys
from perdure.shared.protocol.messages import OutboxBatch
from perdure.shared.protocol.requests import AwaitUpdate, ChangeRequest, DeleteRun, IndexRun, Reply
from perdure.shared.protocol.state import OutboxEntry, Run
from perdure.shared.storage.store_reader import StoreReader
from perdure.shared.store import is_owner_read

type EntryInput = tuple[CacheEntry, Input]

INPUT_TYPES = {
    *ChangeRequest.__args__,
    AwaitUpdate,
    PrefetchedFork,
    OutboxBatch,
    ExpireRecord,
    IndexRun,
}

_decode_reply = msgspec.msgpack.Decoder(Reply).decode


async def load_records(reader: StoreReader, inputs: list[EntryInput]) -> None:
    """Adds the records to each state's `saved_replies`."""
    reads: list[tuple[CacheEntry, str]] = []
    for entry, message in inputs:
        reads += [(entry, record_id) for record_id in _list_record_ids(message)]
        if type(message) is DeleteRun:
            reads += [(entry, record_id) for record_id in await _load_run(reader, entry, message)]
        elif type(message) is IndexRun:
            await _load_past_run(reader, entry, message)
    fields = [(*_locate_table(entry), record_id) for entry, record_id in reads]
    with is_owner_read.set(True):
        records = await reader.store.fields(fields)
    for (entry, record_id), record in zip(reads, records, strict=True):
        if record is not None:
            entry.state.changes.saved_replies[record_id] = _decode_reply(record)
    await _check_outboxes(reader, inputs)


def _list_record_ids(message: Input) -> Iterator[str]:
    if type(message) is ExpireRecord:
        yield message.record_id
    elif type(message) is AwaitUpdate:
        yield message.update_id
    elif message_id := getattr(message, "message_id", None):
        yield keys.build_message_record_id(message_id.id)
    for request in message.requests if type(message) is OutboxBatch else [message]:
        if isinstance(request, ChangeRequest):
            yield from dict.fromkeys((request.request_id, get_rejection_record_id(request)))


async def _load_past_run(
    reader: StoreReader, entry: CacheEntry, request: DeleteRun | IndexRun
) -> Run | None:
    state, run = entry.state, None
    if request.run_id not in (None, state.run.run_id):
        run = await reader.get_run(state.workflow_id, request.run_id)
        state.context.past_runs[request.request_id] = run
    return run


async def _load_run(reader: StoreReader, entry: CacheEntry, request: DeleteRun) -> Iterable[str]:
    """Reads the run if it is a past one. Returns the ids of the records to read for it."""
    state, run = entry.state, await _load_past_run(reader, entry, request) or entry.state.run
    if state.is_open or state.header.past_run_count + state.exists != 1:
        return run.start_request_id, *request.request_ids
    [table] = await reader.store.tables([_locate_table(entry)])
    state.changes.saved_replies |= {name: _decode_reply(record) for name, record in table.items()}
    return ()


async def _check_outboxes(reader: StoreReader, inputs: list[EntryInput]) -> None:
    """Sets `is_in_outbox` of each `ExpireRecord` whose request a workflow sent."""
    expiries: dict[str, list[tuple[ExpireRecord, str]]] = {}  # by sender, with the request id
    for entry, message in inputs:
        if type(message) is ExpireRecord:
            record = entry.state.get_saved_reply(message.record_id)
            if record is not None and record.outbox_id is not None:
                expiries.setdefault(record.outbox_id, []).append((message, record.request_id))
    tables = await reader.get_state_tables(list(expiries)) if expiries else []
    for sent_expiries, table in zip(expiries.values(), tables, strict=True):
        items = try_decode_items(table)
        request_ids = {item.request.request_id for item in items or () if type(item) is OutboxEntry}
        for expiry, request_id in sent_expiries:
            expiry.is_in_outbox = items is None or request_id in request_ids


def _locate_table(entry: CacheEntry) -> tuple[int, str]:
    return entry.shard_index, keys.build_deduplication_key(entry.state.workflow_id)
