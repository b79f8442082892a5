"""Checks that a watcher of the namespace gets each event once and in order, or a valid error."""

import asyncio
from collections import defaultdict

from perdure.shared.errors import LimitExceeded
from perdure.shared.protocol import keys
from perdure.shared.protocol.event_feed import read_feed_ranges
from perdure.shared.storage.packed_history import is_packed

SETTLING_DELAY_S = 3  # the watcher reads the store once a second


class NamespaceWatcher:
    def __init__(self, cluster):
        self.error = None
        self.event_ids = defaultdict(list)  # by history key
        self._cluster = cluster

    async def start(self):
        cluster = self._cluster
        node = cluster.list_ready_nodes("client")[0]
        self.task = node.create_task(self._receive_events(node.role))
        while not all(await read_feed_ranges(cluster.store, range(cluster.shard_count))):
            await asyncio.sleep(0.5)
        await asyncio.sleep(SETTLING_DELAY_S)

    async def _receive_events(self, client):
        try:
            async for item in client.watch():
                key = keys.build_history_key(item.workflow_id, item.run_id)
                self.event_ids[key].append(item.event.id)
        except LimitExceeded as error:
            self.error = error

    async def list_violations(self):
        """Ends the watch. The cluster must be idle, and must have had no run when it began."""
        await asyncio.sleep(SETTLING_DELAY_S)
        self.task.cancel()
        expected_ids, deleted_keys = defaultdict(list), set()
        for commit in self._cluster.store.journal:
            deleted_keys.update(key for key, _ in commit.drops)
            for key, length in commit.truncations:
                del expected_ids[key][length:]
            for key, length, entries in commit.appends:
                if key.startswith("history:") and is_packed(entries[0]):
                    deleted_keys.remove(key)
                elif key.startswith("history:"):
                    expected_ids[key] += range(length + 1, length + len(entries) + 1)
        if self.error and not any(
            key[-keys.RUN_ID_LENGTH :] in str(self.error) for key in deleted_keys
        ):
            return [f"the watch raised {self.error!r}"]
        return [
            f"the watcher got the events {self.event_ids[key]} of {key}, which has {len(ids)}"
            for key, ids in expected_ids.items()
            if self.event_ids[key] != (ids[: len(self.event_ids[key])] if self.error else ids)
        ]
