"""Rebuilds states from the store. It is the inverse of `staging`."""

import logging

from msgspec import MsgspecError, Raw

from perdure.coordinator.state.batch_context import BatchContext
from perdure.coordinator.state.cache import CacheEntry
from perdure.coordinator.state.limiter_state import LimiterState
from perdure.coordinator.state.mutable_state import MutableState
from perdure.shared.protocol import keys
from perdure.shared.protocol.events import ActivityTaskScheduled, decode_event
from perdure.shared.protocol.outcomes import get_outcome
from perdure.shared.protocol.state import AnyItem, OpenActivity, encode_state
from perdure.shared.storage.compressed_events import HistoryCodec
from perdure.shared.storage.packed_history import read_history_entries
from perdure.shared.storage.store_reader import decode_state_table
from perdure.shared.store import Store, StoreError

logger = logging.getLogger("perdure")


async def load_entries(
    store: Store, context: BatchContext, shard_indexes: dict[str, int]
) -> dict[str, CacheEntry]:
    """Loads the workflow ids in `shard_indexes`. The result omits those that cannot be decoded."""
    table_keys = [(index, keys.build_state_key(key)) for key, index in shard_indexes.items()]
    tables = await store.tables(table_keys)
    entries: dict[str, CacheEntry] = {}
    for (workflow_id, shard_index), table in zip(shard_indexes.items(), tables, strict=True):
        try:
            entries[workflow_id] = build_entry(workflow_id, shard_index, context, table)
        except Exception:
            logger.exception("cannot decode the stored state of workflow %r", workflow_id)
    await _load_outcomes(store, entries)
    await _load_activity_inputs(store, entries)
    return entries


def build_entry(
    workflow_id: str, shard_index: int, context: BatchContext, table: dict[str, bytes]
) -> CacheEntry:
    header, field_items = decode_state_table(table)
    cls = LimiterState if workflow_id.startswith(keys.LIMIT_PREFIX) else MutableState
    state = cls(workflow_id, context, header)
    entry = CacheEntry(state, shard_index, keys.build_state_key(workflow_id))
    if not table:
        return entry
    entry.inline_items = {item.key: Raw(encode_state(item)) for item in header.inline_items}
    entry.field_sizes = {item.key: len(table[str(item.key)]) for item in field_items}
    entry.field_bytes = sum(entry.field_sizes.values())
    # Event ids increase and serial numbers decrease, so this is the order of creation.
    for item in sorted([*header.inline_items, *field_items], key=lambda item: abs(item.key)):
        if type(item) is OpenActivity and item.member and item.member_is_poller is None:
            # In a record of release 0.1.0, only the member's address identifies its role.
            item.member_is_poller = item.member.startswith("swf-")
        state.restore_item(item)
    return entry


def try_decode_items(table: dict[str, bytes]) -> list[AnyItem] | None:
    """Returns None for an undecodable state, which is logged when its workflow is loaded."""
    try:
        header, field_items = decode_state_table(table)
    except MsgspecError, KeyError:
        return None
    return [*header.inline_items, *field_items]


async def _load_outcomes(store: Store, entries: dict[str, CacheEntry]) -> None:
    """Removes from `entries` each closed one whose last event is unreadable."""
    closed = [entry for entry in entries.values() if entry.state.exists and not entry.state.is_open]
    ranges = [_build_event_range(entry, entry.state.run.last_event_id) for entry in closed]
    for entry, log in zip(
        closed, await read_history_entries(store, ranges) if ranges else (), strict=True
    ):
        try:
            encoded = await _create_history_codec(store, entry).expand_entry(log[0])
            entry.state.outcome = get_outcome(decode_event(encoded))
        except StoreError:
            raise
        except Exception:
            logger.exception("cannot read the last event of workflow %r", entry.state.workflow_id)
            del entries[entry.state.workflow_id]


async def _load_activity_inputs(store: Store, entries: dict[str, CacheEntry]) -> None:
    """Removes from `entries` each one that has an unreadable input."""
    activities = [
        (entry, item)
        for entry in entries.values()
        for item in entry.state.items.values()
        if type(item) is OpenActivity and item.input_in_history
    ]
    if not activities:
        return
    logs = await store.logs([_build_event_range(entry, task.key) for entry, task in activities])
    codec_entry = None
    for (entry, task), log in zip(activities, logs, strict=True):
        if entry is not codec_entry:
            codec_entry, codec = entry, _create_history_codec(store, entry)
        try:
            event = decode_event(await codec.expand_entry(log[0]))
            assert type(event) is ActivityTaskScheduled
        except StoreError:
            raise
        except Exception:
            if entries.pop(workflow_id := entry.state.workflow_id, None):
                logger.exception("cannot read event %d of workflow %r", task.key, workflow_id)
            continue
        task.scheduled_event, task.input_in_history = event, False
        entry.state.activity_input_bytes += len(event.input or "")


def _build_event_range(entry: CacheEntry, event_id: int) -> tuple[int, str, int, int]:
    history_key = keys.build_history_key(entry.state.workflow_id, entry.state.run.run_id)
    return entry.shard_index, history_key, event_id - 1, event_id


def _create_history_codec(store: Store, entry: CacheEntry) -> HistoryCodec:
    history_key = keys.build_history_key(entry.state.workflow_id, entry.state.run.run_id)
    return HistoryCodec(store, entry.shard_index, history_key)
