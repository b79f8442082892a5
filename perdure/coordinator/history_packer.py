"""Rewrites the histories of closed runs in their packed form, a few at a time between batches.

Its queue is in memory. A history that a crash leaves unpacked is only larger.
"""

import logging
from collections import deque

import msgspec

from perdure.coordinator.cluster.leases import Leases
from perdure.coordinator.committer import Committer
from perdure.coordinator.state.cache import MutableStateCache
from perdure.shared.protocol import keys
from perdure.shared.storage import packed_history
from perdure.shared.storage.store_reader import StoreReader
from perdure.shared.store import Commit

logger = logging.getLogger("perdure")

DELAY_MS = 10_000  # a caller reads the result, and a burst of runs ends, before this has passed
RUNS_PER_COMMIT = 64
MAX_QUEUED_RUNS = 200_000

_NAMES_FIELD = (
    keys.PACKED_NAMES_KEY,
    keys.PACKED_NAMES_KEY,
    msgspec.msgpack.encode(packed_history.NAMES),
)


class HistoryPacker:
    def __init__(
        self, reader: StoreReader, leases: Leases, cache: MutableStateCache, committer: Committer
    ) -> None:
        """A store that keeps its data in memory asks for packing with `packs_histories`."""
        context = cache.context
        if getattr(reader.store, "packs_histories", False) is True:
            context.runs_to_pack = deque(maxlen=MAX_QUEUED_RUNS)
        self.queue = context.runs_to_pack
        self._reader = reader
        self._leases = leases
        self._cache = cache
        self._committer = committer

    def is_due(self, now_ms: int, is_tick: bool = False) -> bool:
        """Between ticks, it waits for a full commit."""
        index = 0 if is_tick else RUNS_PER_COMMIT - 1
        return len(self.queue) > index and self.queue[index][0] <= now_ms - DELAY_MS

    async def pack_histories(self, now_ms: int) -> None:
        """Begins one commit, which it shares with the changes that are ready."""
        committer, runs = self._committer, self._take_due_runs(now_ms)
        if not runs or not await self._reader.has_format(packed_history.FIRST_PACKED_FORMAT):
            return
        workflow_ids = [workflow_id for _, workflow_id in runs.values()]
        is_cached = not self._cache.entries.keys().isdisjoint(workflow_ids)
        if is_cached or committer.is_writing(workflow_ids):
            await committer.flush()  # a run's close or deletion may be uncommitted
        store, stop = self._reader.store, packed_history.MAX_PACKED_EVENTS
        ranges = [(index, key, 0, stop) for key, (index, _) in runs.items()]
        commits: dict[int, Commit] = {}
        for (index, key, *_), entries in zip(ranges, await store.logs(ranges), strict=True):
            try:
                if not packed_history.can_pack(entries):
                    continue
                packed = packed_history.pack_history(entries)
            except msgspec.DecodeError, KeyError:
                logger.exception("cannot pack %r", key)
                continue
            if (commit := commits.get(index)) is None:
                commit = commits[index] = Commit(index, b"", b"")
                commit.puts.append(_NAMES_FIELD)
            commit.drops.append((key, len(entries)))
            commit.appends.append((key, 0, [packed]))
        await committer.commit_writes(commits)

    def _take_due_runs(self, now_ms: int) -> dict[str, tuple[int, str]]:
        """Returns each run's shard and workflow id, by history key."""
        queue, runs = self.queue, dict[str, tuple[int, str]]()
        while queue and queue[0][0] <= now_ms - DELAY_MS and len(runs) < RUNS_PER_COMMIT:
            _, workflow_id, run_id = queue.popleft()
            index = keys.compute_shard_index(workflow_id, self._leases.shard_count)
            if index in self._leases.shards:
                runs[keys.build_history_key(workflow_id, run_id)] = index, workflow_id
        return runs
