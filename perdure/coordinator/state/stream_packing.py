"""Appends a stream's entries to its tail, and moves a full tail to the stream's log as blocks."""

from collections.abc import Sequence

from perdure.coordinator.state.mutable_state import MutableState
from perdure.shared.protocol import keys
from perdure.shared.protocol.streams import LOST_ENTRY, StreamState, is_block_full, pack_entries
from perdure.shared.store import Commit, Store


def stage_streams(state: MutableState, commit: Commit) -> None:
    """An append to a stream's log lacks the entries of its tail, until `pack_streams` adds them."""
    changes, workflow_id = state.changes, state.workflow_id
    new_entries: dict[tuple[str, str], list[bytes]] = {}  # by run id and name
    for (run_id, name), added in (changes.streams or {}).items():
        if added.entries:
            new_entries[run_id, name] = added.entries
        if added.discards:
            key = keys.build_stream_discards_key(workflow_id, run_id, name)
            commit.appends.append((key, added.previous_discard_count, added.discards))
    for run in changes.closed_runs:
        for name, stream in (run.streams or {}).items():
            key = keys.build_stream_key(workflow_id, run.run_id, name)
            _stage_blocks(key, stream, new_entries.pop((run.run_id, name), []), commit)
    for (run_id, name), entries in new_entries.items():  # These are of the open run.
        key = keys.build_stream_key(workflow_id, run_id, name)
        stream = (state.run.streams or {})[name]
        tail_count = stream.entry_count - stream.packed_count
        stream.tail_bytes += sum(map(len, entries))
        if is_block_full(tail_count, stream.tail_bytes):
            _stage_blocks(key, stream, entries, commit)
        else:
            tail_key = keys.build_stream_tail_key(key, stream.packed_count)
            commit.appends.append((tail_key, tail_count - len(entries), entries))


def _stage_blocks(key: str, stream: StreamState, entries: list[bytes], commit: Commit) -> None:
    if stored_count := stream.entry_count - stream.packed_count - len(entries):
        commit.drops.append((keys.build_stream_tail_key(key, stream.packed_count), stored_count))
    if stored_count or entries:
        commit.appends.append((key, stream.packed_count, entries))
    stream.packed_count, stream.tail_bytes = stream.entry_count, 0


async def pack_streams(store: Store, commits: Sequence[Commit]) -> None:
    """Completes the appends of `stage_streams`. Every earlier commit must have finished."""
    appends = [
        (commit, index, keys.build_stream_tail_key(key, length))
        for commit in commits
        for index, (key, length, _) in enumerate(commit.appends)
        if key.startswith(keys.STREAM_PREFIX)
    ]
    if not appends:
        return
    lengths = {key: length for commit in commits for key, length in commit.drops}
    ranges = [(commit.shard, key, 0, lengths[key]) for commit, _, key in appends if key in lengths]
    # A tail is absent if another coordinator has packed it. The fence then rejects this commit.
    tails = {
        key: tail or [LOST_ENTRY] * length
        for (_, key, _, length), tail in zip(ranges, await store.logs(ranges), strict=True)
    }
    for commit, index, tail_key in appends:
        key, length, entries = commit.appends[index]
        commit.appends[index] = key, length, pack_entries(tails.get(tail_key, []) + entries)
