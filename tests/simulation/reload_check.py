"""Checks after every commit that the state reloaded from the store equals the state in memory."""

from unittest import mock

from msgspec.structs import replace

from perdure.coordinator.committer import Committer
from perdure.coordinator.state.item_ids import list_lookup_keys
from perdure.coordinator.state.loading import load_entries
from perdure.shared.protocol import keys
from perdure.shared.storage.compressed_events import HistoryCodec
from perdure.shared.storage.packed_history import read_history_entries


def patch_in_reload_check(store, report_violation):
    """Returns a patch that adds the check to every coordinator.

    It reads `store` directly and never suspends, so it does not change what a seed does.
    """
    stage, write_and_publish = Committer._stage_ready_entries, Committer._write_and_publish
    cached_entries = {}  # by coordinator

    def record_and_stage(committer, *arguments):
        # Includes the entries that this commit does not change, and those that it evicts.
        cached_entries[committer.leases] = list(committer.dispatcher.cache.entries.values())
        return stage(committer, *arguments)

    async def commit_and_check(committer, staged):
        entries = cached_entries.pop(committer.leases, [])
        fenced_shards = await write_and_publish(committer, staged)
        # After a failover or a rollback, the store no longer holds this coordinator's last commit.
        current_shards = {
            index
            for index, shard in committer.leases.shards.items()
            if store.get_fence(index) == shard.stored_fence and not shard.truncations
        }
        entries = [
            entry
            for entry in entries
            if entry.shard_index in current_shards
            and not (entry.is_touched or entry in committer._ready or entry in committer._deferred)
            and entry.state.workflow_id not in committer.write_ahead.changes
        ]
        for difference in await find_differences(store, entries):
            report_violation("reload", difference)
        return fenced_shards

    return mock.patch.multiple(
        Committer, _stage_ready_entries=record_and_stage, _write_and_publish=commit_and_check
    )


async def find_differences(store, entries):
    differences = []
    for entry in entries:
        workflow_id, run = entry.state.workflow_id, entry.state.run
        loaded = await load_entries(store, entry.state.context, {workflow_id: entry.shard_index})
        in_memory, reloaded = extract_stored_state(entry), extract_stored_state(loaded[workflow_id])

        in_memory["recent_events"] = list(map(bytes, entry.state.recent_events))
        start_index = run.last_event_id - len(entry.state.recent_events)
        history_key = keys.build_history_key(workflow_id, run.run_id)
        event_range = entry.shard_index, history_key, start_index, None
        [log] = await read_history_entries(store, [event_range])
        codec = HistoryCodec(store, entry.shard_index, history_key)
        reloaded["recent_events"] = [await codec.expand_entry(stored) for stored in log]

        differences += [
            f"{name} of {workflow_id!r} is {value} in memory, but {reloaded[name]} after a reload"
            for name, value in in_memory.items()
            if value != reloaded[name]
        ]
    return differences


def extract_stored_state(entry):
    """Returns everything that is stored, or derived from what is stored, by name."""
    state = entry.state
    has_header = state.items or state.may_have_saved_replies
    next_due_item = state.find_next_due_item()
    return {
        "header": replace(state.header, inline_items=[]) if has_header else None,
        "items": state.items,
        "run_status": (state.run.run_id, state.exists, state.is_open, state.semantics),
        "decision_route": (state.decision_route, state.queue_override),
        "outcome": state.outcome,
        "decision_task": state.decision_task,
        "task_counts": (state.queued_count, state.assigned_count),
        "activity_input_bytes": state.activity_input_bytes,
        "outbox": {receiver: list(queue) for receiver, queue in state.outbox.entries.items()},
        "next_due_ms": next_due_item and next_due_item.due_ms,
        "item_index": {
            lookup_key: getattr(state.find_item(*lookup_key), "key", None)
            for item in state.items.values()
            for lookup_key in list_lookup_keys(item)
        },
        "limiter_counts": [getattr(state, n, None) for n in ("running_count", "rate_token_count")],
        "item_locations": (entry.inline_items, entry.field_sizes, entry.field_bytes),
    }
