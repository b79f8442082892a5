"""Adds the writes of a shard's event feed to a commit."""

from collections.abc import Iterable
from itertools import islice

from msgspec.msgpack import encode

from perdure.coordinator.cluster.shard import Shard
from perdure.coordinator.state.mutable_state import MutableState
from perdure.coordinator.state.pending_changes import PendingChanges
from perdure.shared.protocol import event_feed, keys
from perdure.shared.protocol.event_feed import FeedEntry, FeedRange, iter_segments
from perdure.shared.store import Commit

# A new feed starts at the fence's serial times this. No commit has as many entries, so its indexes
# follow those of every earlier feed after a gap, which a watcher of that feed detects.
INDEXES_PER_SERIAL = 2**24


def stage_feed(
    shard: Shard, commit: Commit, workflows: Iterable[tuple[int, MutableState, PendingChanges]]
) -> None:
    """Creates, extends or deletes the feed. `workflows` includes those of other shards."""
    first_index = shard.fence.serial * INDEXES_PER_SERIAL
    feed = shard.feed or FeedRange(first_index, first_index)
    if not shard.feed_ticks:
        _drop_entries(feed, feed.stop, commit)
        commit.removes.append((keys.FEED_KEY, keys.HEADER_FIELD))
        shard.feed = None
        return
    entries: list[bytes] = []
    for index, state, changes in workflows:
        if index == shard.index:
            changes.feed_index = feed.stop + len(entries)
            for run_id, length, events in changes.appends:
                entry = FeedEntry(state.workflow_id, run_id, length + 1, length + len(events))
                entries.append(encode(entry))
    if entries or shard.feed is None:
        oldest_index = feed.stop - event_feed.MIN_RETAINED_ENTRIES
        _drop_entries(feed, oldest_index - oldest_index % event_feed.SEGMENT_LENGTH, commit)
        remaining = iter(entries)
        for key, start, stop in iter_segments(feed.stop, feed.stop + len(entries)):
            commit.appends.append((key, start, list(islice(remaining, stop - start))))
        feed.stop += len(entries)
        commit.puts.append((keys.FEED_KEY, keys.HEADER_FIELD, encode(feed)))
        shard.feed = feed


def _drop_entries(feed: FeedRange, stop: int, commit: Commit) -> None:
    commit.drops += [(key, length) for key, _, length in iter_segments(feed.start, stop)]
    feed.start = max(feed.start, stop)
