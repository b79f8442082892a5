"""Converts pending changes to store writes, whose size is independent of the state's size."""

from msgspec import Raw
from msgspec.structs import replace

from perdure.coordinator.cluster.shard import Shard
from perdure.coordinator.state.cache import CacheEntry
from perdure.coordinator.state.mutable_state import MutableState
from perdure.coordinator.state.pending_changes import PendingChanges
from perdure.coordinator.state.stream_packing import stage_streams
from perdure.shared.protocol import keys
from perdure.shared.protocol import state as records
from perdure.shared.protocol.builds import get_ranking, rank_route
from perdure.shared.protocol.value_types import Route
from perdure.shared.store import Commit

MAX_INLINE_ITEMS = 4
MAX_INLINE_ITEM_BYTES = 1_024
MAX_STORED_INPUT_LENGTH = 256  # a longer activity input is stored only in its event


def stage_entry(entry: CacheEntry, shard: Shard, commit: Commit, is_evicting: bool) -> None:
    """With `is_evicting`, the entry is about to leave the cache while it has queued tasks."""
    state = entry.state
    changes, header = state.changes, state.header
    if changes.saved_record_ids:
        _stage_saved_replies(state, shard)
    has_work = state.queued_count or state.assigned_count or state.outbox.entries
    is_busy = bool(has_work) and not is_evicting
    is_overdue = 0 < header.due_ms <= state.context.now_ms
    has_changes = changes.events or changes.item_keys or changes.fields or changes.is_run_changed
    has_index_changes = is_overdue or header.evicted_backlogs or header.in_busy_index != is_busy
    has_other_changes = changes.dropped_histories or changes.index_entries
    if not (has_changes or has_other_changes or has_index_changes or is_evicting):
        return

    workflow_id, table_key = state.workflow_id, entry.table_key
    state.flush_events()
    for run_id, length, events in changes.appends:
        commit.appends.append((keys.build_history_key(workflow_id, run_id), length, events))
    if changes.streams or changes.closed_runs:
        stage_streams(state, commit)
    _stage_items(entry, table_key, commit)
    if header.evicted_backlogs or is_evicting:
        _stage_evicted_backlogs(state, shard, is_evicting)
    if is_busy != header.in_busy_index:
        header.in_busy_index = is_busy
        changes.index_entries[keys.BUSY_INDEX, workflow_id.encode()] = is_busy
    if is_overdue or not is_busy:
        _stage_due_entry(state, is_busy)

    if header.run is None and not state.items and not state.may_have_saved_replies:
        commit.removes.append((table_key, keys.HEADER_FIELD))
    else:
        # The items are already encoded, and the encoder copies `Raw` values unchanged.
        header.inline_items = [*entry.inline_items.values()]  # type: ignore[list-item]
        commit.puts.append((table_key, keys.HEADER_FIELD, records.encode_state(header)))
    if changes.fields or changes.index_entries or changes.dropped_histories:
        _stage_other_keys(changes, commit)


def _stage_saved_replies(state: MutableState, shard: Shard) -> None:
    changes, table_key = state.changes, keys.build_deduplication_key(state.workflow_id)
    for record_id in changes.saved_record_ids:
        record = changes.saved_replies[record_id]
        changes.fields[table_key, record_id] = records.encode_state(record)
        if record.saved_tick is not None:
            prefix = keys.build_expiry_prefix(record.saved_tick, record_id)
            changes.index_entries[keys.EXPIRY_INDEX, (prefix + state.workflow_id).encode()] = True
            state.header.last_expiry_entry = max(state.header.last_expiry_entry, prefix)
            shard.expiry_tick = min(shard.expiry_tick, record.saved_tick)


def _stage_other_keys(changes: PendingChanges, commit: Commit) -> None:
    commit.drops += changes.dropped_histories
    for (key, name), value in changes.fields.items():
        if value is None:
            commit.removes.append((key, name))
        else:
            commit.puts.append((key, name, value))
    for index_entry, is_indexed in changes.index_entries.items():
        (commit.index_adds if is_indexed else commit.index_removes).append(index_entry)


def stage_evicted_task_counts(shard: Shard, commit: Commit) -> None:
    for route in shard.changed_count_routes:
        field = keys.EVICTED_TASK_COUNTS_KEY, keys.encode_route(route)
        if count := shard.evicted_task_counts.get(route):
            commit.puts.append((*field, b"%d" % count))
        else:
            commit.removes.append(field)
    shard.changed_count_routes.clear()


def _stage_items(entry: CacheEntry, table_key: str, commit: Commit) -> None:
    inline_items, field_sizes, items = entry.inline_items, entry.field_sizes, entry.state.items
    for key in entry.state.changes.item_keys:
        item = items.get(key)
        inline_items.pop(key, None)
        if field_size := field_sizes.pop(key, 0):
            entry.field_bytes -= field_size
        if item is None:
            if field_size:
                commit.removes.append((table_key, str(key)))
            continue
        if type(item) is records.OpenActivity:
            event = item.scheduled_event
            if len(event.input or "") > MAX_STORED_INPUT_LENGTH:
                event = replace(event, input=None)
                item = replace(item, scheduled_event=event, input_in_history=True)
        encoded = records.encode_state(item)
        can_inline = not field_size and len(inline_items) < MAX_INLINE_ITEMS
        if can_inline and len(encoded) <= MAX_INLINE_ITEM_BYTES:
            inline_items[key] = Raw(encoded)
        else:
            field_sizes[key] = len(encoded)
            entry.field_bytes += len(encoded)
            commit.puts.append((table_key, str(key), encoded))


def _stage_due_entry(state: MutableState, is_busy: bool) -> None:
    """A shard's new owner loads every busy workflow, so only an idle one needs a due entry."""
    item = None if is_busy else state.find_next_due_item()
    old_due_ms, new_due_ms = state.header.due_ms, item.due_ms if item else 0
    if new_due_ms != old_due_ms:
        state.header.due_ms = new_due_ms
        for due_ms in filter(None, (old_due_ms, new_due_ms)):
            index_entry = keys.DUE_INDEX, keys.encode_due_entry(due_ms, state.workflow_id)
            state.changes.index_entries[index_entry] = due_ms == new_due_ms


def _stage_evicted_backlogs(state: MutableState, shard: Shard, is_evicting: bool) -> None:
    old_backlogs = state.header.evicted_backlogs
    state.header.evicted_backlogs = _build_evicted_backlogs(state) if is_evicting else ()
    for is_added, backlogs in (False, old_backlogs), (True, state.header.evicted_backlogs):
        for backlog in backlogs:
            index_key = keys.build_evicted_backlog_key(rank_route(backlog.route, backlog.ranking))
            state.changes.index_entries[index_key, backlog.index_entry] = is_added
            shard.count_evicted_backlog(backlog, is_added)


def _build_evicted_backlogs(state: MutableState) -> tuple[records.EvictedBacklog, ...]:
    sort_keys: dict[Route, list[tuple[int, int]]] = {}
    for item in state.items.values():
        if isinstance(item, records.PendingTask) and item.queued_ms:
            sort_key = -state.get_priority(item), item.queued_ms
            sort_keys.setdefault(state.get_queue_route(item), []).append(sort_key)
    backlogs = []
    for route, route_sort_keys in sort_keys.items():
        rank, queued_ms = min(route_sort_keys)
        index_entry = keys.encode_backlog_entry(-rank, queued_ms, state.workflow_id)
        fields = len(route_sort_keys), index_entry, get_ranking(route)
        backlogs.append(records.EvictedBacklog(rank_route(route, None), *fields))
    return tuple(backlogs)
