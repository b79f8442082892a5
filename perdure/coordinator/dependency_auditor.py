"""Finds the runs that wait for another shard, so that they check that it still knows of them.

One shard can roll back alone, and then it has forgotten a child, a subscriber or a permit, or the
notification that it received for one. A rollback may leave no evidence, but it always makes a
coordinator acquire the shard again. So each acquisition starts a slow pass over the open runs.
"""

from heapq import nlargest
from itertools import batched, chain

from perdure.coordinator.cluster.leases import Leases
from perdure.coordinator.internal_messages import LoadWorkflow
from perdure.coordinator.rules.dependencies import is_dependency
from perdure.coordinator.state.cache import MutableStateCache
from perdure.coordinator.state.loading import try_decode_items
from perdure.shared.protocol import keys
from perdure.shared.protocol.value_types import OPEN_STATUSES
from perdure.shared.storage.store_reader import StoreReader
from perdure.shared.store import Scan

RUNS_PER_TICK = 512
_INDEX_KEYS = tuple(map(keys.build_status_index_key, sorted(OPEN_STATUSES)))


class DependencyAuditor:
    def __init__(self, reader: StoreReader, leases: Leases, cache: MutableStateCache) -> None:
        self._reader = reader
        self._leases = leases
        self._cache = cache
        self._is_requested = False
        self._cursors: dict[int, bytes] = {}  # for each shard that the pass has yet to finish

    @property
    def is_active(self) -> bool:
        return self._is_requested or bool(self._cursors)

    def request_pass(self) -> None:
        """A pass in progress finishes first, or frequent failovers would starve the oldest runs."""
        self._is_requested = self._leases.shard_count > 1 and not self._leases.single_coordinator

    async def scan(self) -> list[LoadWorkflow]:
        workflow_ids = []
        if not self._cursors:
            self._is_requested, self._cursors = False, dict.fromkeys(self._leases.shards, b"\xff")
            # A limiter is in no index. One that is not cached checks its permits when it is loaded.
            workflow_ids = [id_ for id_ in self._cache.entries if id_.startswith(keys.LIMIT_PREFIX)]
        open_ids = await self._list_next_workflow_ids()
        tables = await self._reader.get_state_tables(open_ids)
        for workflow_id, table in zip(open_ids, tables, strict=True):
            if any(map(is_dependency, try_decode_items(table) or ())):
                workflow_ids.append(workflow_id)
        return [LoadWorkflow(id_, check_dependencies=True) for id_ in workflow_ids]

    async def _list_next_workflow_ids(self) -> list[str]:
        """Reads the newest runs first, because a rollback loses recent work.

        A shard's indexes share one cursor, so a run that changes its status is not missed.
        """
        cursors = [(i, cursor) for i, cursor in self._cursors.items() if i in self._leases.shards]
        limit, self._cursors = RUNS_PER_TICK // max(1, len(cursors)) + 1, {}
        scans = [
            Scan(index, key, limit, below=cursor, descending=True)
            for index, cursor in cursors
            for key in _INDEX_KEYS
        ]
        pages = batched(await self._reader.store.scan(scans), len(_INDEX_KEYS), strict=True)
        workflow_ids = []
        for (index, _), shard_pages in zip(cursors, pages, strict=True):
            entries = nlargest(limit, chain(*shard_pages))
            workflow_ids += [keys.decode_run_entry(entry)[2] for entry in entries]
            if len(entries) == limit:
                self._cursors[index] = entries[-1]
        return workflow_ids
