"""An in-memory store that can roll back, and each node's unreliable connection to it."""

import asyncio
import itertools
from collections import defaultdict
from functools import partial

from perdure.coordinator.cluster.shard import decode_fence
from perdure.shared.store import CATALOG_SHARD, StoredKey, StoreError
from tests.simulation.failpoints import Failpoint


class MemoryStore:
    """Passes the store contract. It journals every commit, so that it can undo the latest."""

    truncates_logs = True

    def __init__(self):
        self.journal = []
        self.full_reason = None
        self.lost_fences = set()  # (shard, fence) of the commits that a rollback undid
        self._rollback_index = 0  # in `journal`
        self._catalog = defaultdict(dict)
        self._clear_shards()

    def _clear_shards(self):
        self._fences = {}
        self._logs = defaultdict(list)
        self._tables = defaultdict(dict)
        self.indexes = defaultdict(set)

    def roll_back(self, commit_count, shards):
        """Undoes those of the last `commit_count` commits that were applied to `shards`."""
        older, newer = self.journal[:-commit_count], self.journal[-commit_count:]
        self.journal = []
        self._clear_shards()
        for commit in older + [commit for commit in newer if commit.shard not in shards]:
            self.apply(commit)
        self.lost_fences |= {(c.shard, c.fence) for c in newer if c.shard in shards}
        self._rollback_index = len(self.journal)

    def count_leases_since_rollback(self, shard):
        commits = self.journal[self._rollback_index :]
        return len({decode_fence(c.fence).acquired_serial for c in commits if c.shard == shard})

    def get_fence(self, shard):
        return self._fences.get(shard, b"")

    def has_expected_fence(self, commit):
        return self.get_fence(commit.shard) == commit.expected

    def apply(self, commit):
        if not self.has_expected_fence(commit):
            return False
        shard = commit.shard
        self.journal.append(commit)
        self._fences[shard] = commit.fence
        self.lost_fences.discard((shard, commit.fence))
        for key, length in commit.truncations:
            del self._logs[shard, key][length:]
        for key, _ in commit.drops:
            self._logs.pop((shard, key), None)
        for key, _, entries in commit.appends:
            self._logs[shard, key] += entries
        for key, name in commit.removes:
            self._tables[shard, key].pop(name, None)
        for key, name, value in commit.puts:
            self._tables[shard, key][name] = value
        for key, entry in commit.index_removes:
            self.indexes[shard, key].discard(entry)
        for key, entry in commit.index_adds:
            self.indexes[shard, key].add(entry)
        return True

    async def commit(self, commits):
        return [self.apply(commit) for commit in commits]

    async def fences(self, shard_count):
        return [self.get_fence(shard) for shard in range(shard_count)]

    async def tables(self, keys):
        return [dict(self._tables.get(tuple(key), ())) for key in keys]

    async def fields(self, keys):
        return [self._tables.get((shard, key), {}).get(name) for shard, key, name in keys]

    async def logs(self, ranges):
        return [self._logs.get((shard, key), [])[start:stop] for shard, key, start, stop in ranges]

    async def scan(self, scans):
        return [self._scan_index(scan) for scan in scans]

    def _scan_index(self, scan):
        entries = (
            entry
            for entry in self.indexes.get((scan.shard, scan.key), ())
            if (scan.above is None or entry > scan.above)
            and (scan.below is None or entry < scan.below)
        )
        return sorted(entries, reverse=scan.descending)[: scan.limit]

    async def catalog(self, key):
        return dict(self._catalog[key])

    async def swap(self, key, name, expected, value):
        table = self._catalog[key]
        if table.get(name) != expected:
            return False
        if value is None:
            table.pop(name, None)
        else:
            table[name] = value
        return True

    async def iter_keys(self):
        catalog = {(CATALOG_SHARD, key): table for key, table in self._catalog.items()}
        kinds = {"log": self._logs, "table": self._tables | catalog, "index": self.indexes}
        for kind, contents in kinds.items():
            yield [StoredKey(kind, *key) for key, content in contents.items() if content]

    async def nearly_full(self):
        return self.full_reason

    async def close(self):
        pass


class StoreConnection:
    """Adds latency, outages and the commit failpoints to one node's calls to the store."""

    truncates_logs = True

    def __init__(self, cluster, node):
        self._cluster = cluster
        self._node = node
        self._store = cluster.store
        self._received_fences = {}  # by shard: the latest that a read or a commit's reply gave
        self.has_observed_rollback = False

    async def commit(self, commits):
        cluster, node = self._cluster, self._node
        has_data = any(commit.appends or commit.puts for commit in commits)
        failpoint = node.failpoint if has_data else None
        if has_data and cluster.on_data_commit is not None:
            cluster.on_data_commit()
        if failpoint is Failpoint.LATE_COMMIT:
            node.trigger_failpoint()
            delay_s = cluster.random.choice((0.01, 0.5, 6)) * cluster.random.random()
            cluster.call_later(delay_s, lambda: [self._store.apply(commit) for commit in commits])
            raise StoreError("the commit timed out")
        if failpoint is Failpoint.BEFORE_COMMIT:
            node.trigger_failpoint()
        await self._simulate_network_hop()
        applied = await self._store.commit(commits)
        cluster.record_trace("commit", node.name, commits, applied)
        if failpoint in (Failpoint.AFTER_COMMIT, Failpoint.LOST_REPLY, Failpoint.LATE_REPLY):
            node.trigger_failpoint()
        elif failpoint is Failpoint.WHILE_PUBLISHING:
            node.failpoint = Failpoint.ON_SEND
        if failpoint is Failpoint.LATE_REPLY:
            await asyncio.sleep(cluster.random.uniform(0, 7))
        await self._simulate_network_hop()
        if failpoint is Failpoint.LOST_REPLY:
            raise StoreError("the connection closed before the reply")
        for commit in itertools.compress(commits, applied):
            self._received_fences[commit.shard] = commit.fence
        return applied

    async def fences(self, shard_count):
        """Records whether the node has evidence of a rollback, which it must then log.

        It has none if the reply to each lost commit was lost too. A fence names only the latest
        acquisition, so a second one overwrites the evidence.
        """
        store, fences = self._store, await self._call_with_latency("fences", shard_count)
        for shard, fence in enumerate(fences):
            was_lost = (shard, self._received_fences.get(shard)) in store.lost_fences
            if was_lost and (shard, fence) not in store.lost_fences:
                self.has_observed_rollback |= store.count_leases_since_rollback(shard) <= 1
            self._received_fences[shard] = fence
        return fences

    async def _simulate_network_hop(self):
        cluster, node = self._cluster, self._node
        generation = cluster.store_generation
        await asyncio.sleep(cluster.store_latency_s * node.latency_factor * cluster.random.random())
        if node.store_down_until_s > cluster.loop.time() or generation != cluster.store_generation:
            raise StoreError("the store is unreachable")

    async def _call_with_latency(self, name, *args):
        method = getattr(self._store, name)
        if self._cluster.random.random() < 0.5:
            await self._simulate_network_hop()
            return await method(*args)
        result = await method(*args)  # may be stale by the time that it is returned
        await self._simulate_network_hop()
        return result

    def __getattr__(self, name):
        getattr(self._store, name)  # `hasattr` must be false for an optional method
        return partial(self._call_with_latency, name)

    async def nearly_full(self):
        return self._store.full_reason

    async def close(self):
        pass
