"""Acquires and releases shards, and drops the cached state of those that are no longer owned."""

import asyncio
import logging
from dataclasses import dataclass

from perdure.coordinator.cluster.leases import Leases
from perdure.coordinator.cluster.shard import Shard
from perdure.coordinator.health_monitor import HealthMonitor
from perdure.coordinator.index_scanner import IndexScanner
from perdure.coordinator.matching.dispatcher import Dispatcher
from perdure.coordinator.write_ahead import load_truncations
from perdure.shared.protocol import event_feed
from perdure.shared.store import Store, StoreError

logger = logging.getLogger("perdure")


@dataclass(slots=True)
class ShardController:
    store: Store
    leases: Leases
    dispatcher: Dispatcher
    scanner: IndexScanner
    health: HealthMonitor
    _last_reset_tick: int = -1
    _last_store_error: str = ""

    async def rebalance_shards(self) -> None:
        leases, health, now_s = self.leases, self.health, asyncio.get_running_loop().time()
        health.trigger.is_rebalance_due = False
        # Without the broker this coordinator cannot serve any shard, but a peer may be able to.
        owned = list(leases.shards.values())
        if surplus := owned if health.is_partitioned else leases.select_surplus_shards(now_s):
            await self.release_shards(surplus)
            health.broadcast_heartbeat()
        if health.is_partitioned:
            return
        if acquired := await leases.acquire(now_s):
            self.dispatcher.last_takeover_s = leases.last_takeover_s
            await self.scanner.load_evicted_task_counts(acquired)
            await self._load_feeds(acquired)
            await load_truncations(self.store, acquired)
            health.record_unreachable()
            logger.info("owns %d of %d shards", len(leases.shards), leases.shard_count)
        if health.is_store_down:
            logger.warning("the store is answering again")
            health.registry.reset_missed_heartbeats()
        if acquired or health.is_store_down:
            health.is_store_down = False
            health.broadcast_heartbeat()

    async def release_shards(self, shards: list[Shard]) -> None:
        self._drop_shards([shard.index for shard in shards])
        await self.leases.release(shards)

    def drop_fenced_shards(self, shard_indexes: list[int]) -> None:
        logger.warning("shards %s have been taken over", shard_indexes)
        self._drop_shards(shard_indexes)
        self.health.trigger.is_rebalance_due = True
        self.health.trigger.request_batch()
        self.health.broadcast_heartbeat()

    def reset_after_error(self, error: Exception) -> None:
        """Drops every shard, because only the store knows whether the last commit was applied."""
        health, trigger, cache = self.health, self.health.trigger, self.dispatcher.cache
        if not isinstance(error, StoreError):
            logger.error("the coordinator is reloading its shards after an error", exc_info=error)
        elif not health.is_store_down or str(error) != self._last_store_error:
            self._last_store_error = str(error)
            logger.error("the store is failing, and work waits until it is back: %s", error)
        trigger.is_rebalance_due = bool(self.leases.shards) and isinstance(error, StoreError)
        # Reacquire the shards immediately, but at most once per heartbeat interval.
        is_first_reset = self._last_reset_tick != health.tick_count
        trigger.is_requested = trigger.is_rebalance_due and is_first_reset
        self._last_reset_tick, health.is_store_down = health.tick_count, True
        self._drop_shards(list(self.leases.shards))
        cache.touched_entries.clear()
        cache.context.enqueued_tasks.clear()
        cache.context.early_tasks.clear()
        cache.context.query_tasks.clear()
        cache.context.past_run_lookups.clear()
        health.broadcast_heartbeat()

    async def _load_feeds(self, shards: list[Shard]) -> None:
        feeds = await event_feed.read_feed_ranges(self.store, [shard.index for shard in shards])
        for shard, feed in zip(shards, feeds, strict=True):
            if feed is not None:
                shard.feed, shard.feed_ticks = feed, event_feed.LIFETIME_TICKS

    def _drop_shards(self, shard_indexes: list[int]) -> None:
        for index in shard_indexes:
            del self.leases.shards[index]
        for entry in list(self.dispatcher.cache.entries.values()):
            if entry.shard_index not in self.leases.shards:
                self.dispatcher.evict(entry)
