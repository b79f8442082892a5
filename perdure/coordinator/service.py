"""The coordinator as a service: it connects the components, and runs the batch loop."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from perdure.coordinator.batch_processor import BatchProcessor
from perdure.coordinator.batch_trigger import BatchTrigger
from perdure.coordinator.cluster.leases import Leases
from perdure.coordinator.cluster.member_registry import MemberRegistry
from perdure.coordinator.cluster.shard import NEVER_MS
from perdure.coordinator.committer import Committer
from perdure.coordinator.dependency_auditor import DependencyAuditor
from perdure.coordinator.fork_prefetcher import ForkPrefetcher
from perdure.coordinator.health_monitor import HealthMonitor
from perdure.coordinator.history_packer import HistoryPacker
from perdure.coordinator.inbox import Inbox
from perdure.coordinator.index_scanner import IndexScanner
from perdure.coordinator.matching import status_reports
from perdure.coordinator.matching.build_loader import BuildLoader
from perdure.coordinator.matching.dispatcher import Dispatcher
from perdure.coordinator.message_handler import MessageHandler
from perdure.coordinator.publisher import Publisher
from perdure.coordinator.shard_controller import ShardController
from perdure.coordinator.state.batch_context import BatchContext
from perdure.coordinator.state.cache import DEFAULT_CAPACITY, MutableStateCache
from perdure.coordinator.state.commit_compressor import CommitCompressor
from perdure.coordinator.write_ahead import WriteAhead
from perdure.shared.messaging.channel import MessageChannel
from perdure.shared.protocol.messages import BROADCAST_TOPIC, COORDINATORS_TOPIC, Backlog
from perdure.shared.runtime import Runtime
from perdure.shared.storage.store_reader import StoreReader, read_store_metadata
from perdure.shared.store import Store, StoreError
from perdure.shared.transport import Transport

PRUNE_INTERVAL_TICKS = 30
SAMPLE_INTERVAL_TICKS = 60
# A frame reaches the socket after this many loop iterations, and must not wait for the next batch.
ITERATIONS_TO_SEND = 3


class Coordinator:
    def __init__(
        self,
        store: Store,
        transport: Transport,
        runtime: Runtime,
        *,
        name: str,
        shards: int = 16,
        single_coordinator: bool = False,
        capacity: int = DEFAULT_CAPACITY,
    ) -> None:
        """`shards` applies only to a new store. `single_coordinator` asserts that no other runs."""
        self.name = name
        self.store = store
        self._runtime = runtime
        self._new_store_shard_count = shards

        timing, reader = runtime.timing, StoreReader(store)
        self._channel = channel = MessageChannel(transport, "coordinator", runtime)
        self._leases = leases = Leases(store, channel.address, timing, single_coordinator)
        self._registry = registry = MemberRegistry(timing, channel.is_local)
        context = BatchContext(runtime, lambda route: self._dispatcher.list_live_builds(route))
        context.get_clock = leases.get_clock
        context.list_member_builds = registry.list_member_builds
        self._cache = cache = MutableStateCache(context, capacity)
        self._trigger = trigger = BatchTrigger(context)
        self._inbox = inbox = Inbox(on_put=trigger.request_batch)
        self._dispatcher: Dispatcher = (dispatcher := Dispatcher(registry, cache))
        self._scanner = scanner = IndexScanner(store, leases.shards, dispatcher)
        self._auditor = DependencyAuditor(reader, leases, cache)
        self._publisher = publisher = Publisher(channel, registry, inbox)
        self._prefetcher = prefetcher = ForkPrefetcher(reader, inbox)
        self._health = HealthMonitor(name, timing, leases, registry, publisher, inbox, trigger)
        self._shard_controller = ShardController(store, leases, dispatcher, scanner, self._health)
        handler = MessageHandler(self._health, dispatcher, scanner, publisher, prefetcher, inbox)
        self._receive, on_member_message = handler.receive, handler.handle_member_message
        loader = BuildLoader(store, registry, cache)
        drop_shards = self._shard_controller.drop_fenced_shards
        write_ahead = WriteAhead(reader, leases.shards, dispatcher, inbox, trigger.request_batch)
        compressor = CommitCompressor(reader)
        self._committer = Committer(
            store, compressor, write_ahead, leases, dispatcher, publisher, trigger, drop_shards
        )
        self._packer = HistoryPacker(reader, leases, cache, self._committer)
        self._processor = BatchProcessor(
            reader,
            loader,
            context,
            leases,
            cache,
            dispatcher,
            self._committer,
            publisher,
            inbox,
            on_member_message,
        )

    async def start(self) -> None:
        metadata = await read_store_metadata(self.store, self._new_store_shard_count)
        assert metadata is not None
        self._leases.shard_count = metadata.shards
        topics = [COORDINATORS_TOPIC, BROADCAST_TOPIC]
        await self._channel.open(topics, self._receive, self._health.handle_reconnect)
        try:
            self._cache.context.store_full_reason = await self.store.nearly_full()
            await self._shard_controller.rebalance_shards()
        except BaseException:
            await self._channel.close()
            raise
        self._health.discover_cluster()
        self._batch_task = asyncio.create_task(self._run_batch_loop())
        self._heartbeat_task = asyncio.create_task(self._health.run())

    async def stop(self) -> None:
        """Finishes the current batch and releases the shards, so that a peer takes over at once."""
        self._health.is_stopping = True
        self._heartbeat_task.cancel()
        self.request_batch()
        await self._batch_task
        await self._apply_remaining_reports()
        self._trigger.cancel_timer()
        for member in self._registry.members.values():
            self._publisher.send_acks(member)
        with suppress(StoreError):  # the leases then expire instead
            await self._shard_controller.release_shards(list(self._leases.shards.values()))
        self._health.broadcast_heartbeat()
        await self._channel.close()
        for task in self._prefetcher.tasks:
            task.cancel()

    @property
    def healthy(self) -> bool:
        return self._health.is_healthy

    @property
    def shards(self) -> list[int]:
        return sorted(self._leases.shards)

    def compute_backlog(self) -> list[Backlog]:
        return status_reports.compute_backlog(self._dispatcher, self._leases.shards.values())

    def get_idle_deadline_ms(self) -> int | None:
        """Returns None while any work is in progress, and otherwise the next deadline or 0."""
        if (
            self._trigger.waiter is None
            or self._trigger.is_requested
            or not self._committer.is_idle
            or self._cache.entries_with_outbox
            or self._prefetcher.tasks
            or any(member.assignments for member in self._registry.members.values())
        ):
            return None
        due_ms = self._get_next_deadline_ms()
        return 0 if due_ms == NEVER_MS else due_ms

    def set_idle_callback(self, callback: Callable[[], None]) -> None:
        self._trigger.on_idle = callback

    def request_batch(self) -> None:
        self._trigger.request_batch()

    async def _run_batch_loop(self) -> None:
        trigger, loop = self._trigger, asyncio.get_running_loop()
        while not self._health.is_stopping:
            trigger.is_requested = False
            try:
                await self._run_batch()
                if self._inbox or self._processor.has_undispatched_tasks or self._set_timer():
                    trigger.is_requested = True
            except Exception as error:
                await self._reset_after_error(error)
            if self._prefetcher.tasks:
                self._prefetcher.batch_finished.set()
            if trigger.is_requested or self._health.is_stopping:
                for _ in range(ITERATIONS_TO_SEND):
                    await asyncio.sleep(0)
                continue
            trigger.waiter = loop.create_future()
            if trigger.on_idle is not None:
                trigger.on_idle()
            await trigger.waiter
            trigger.waiter = None

    async def _apply_remaining_reports(self) -> None:
        """A worker in this process has already stopped, and will not resend its reports."""
        if self._health.is_store_down:
            return
        try:
            for _ in range(0, len(self._inbox.reports), self._processor.batch_size):
                await self._run_batch()
            while self._committer.write_ahead.changes:
                await self._committer.flush()
            await self._committer.flush(include_deferred=True)
            while self._packer.queue:
                await self._packer.pack_histories(NEVER_MS)
            await self._committer.flush()
        except Exception as error:
            await self._reset_after_error(error)

    async def _reset_after_error(self, error: Exception) -> None:
        await self._committer.discard_changes()
        self._shard_controller.reset_after_error(error)

    async def _run_batch(self) -> None:
        trigger, scanner, processor = self._trigger, self._scanner, self._processor
        is_tick, trigger.is_maintenance_due = trigger.is_maintenance_due, False
        if is_tick or trigger.is_rebalance_due:
            await self._committer.flush(include_deferred=True)
            await self._shard_controller.rebalance_shards()
        now_ms, resend_before_ms = self._runtime.now_ms(), 0
        if is_tick:
            await self._run_maintenance()
            resend_before_ms = now_ms - int(1000 * self._runtime.timing.resend_interval_s)
        if self._packer.is_due(now_ms, is_tick):
            await self._packer.pack_histories(now_ms)
        loads = []
        if scanner.needs_scan(now_ms):
            await self._committer.flush()
            loads = await scanner.scan(now_ms, processor.batch_size)
        if is_tick and self._auditor.is_active:
            loads += await self._auditor.scan()
        scanner.update_evicted_ranks()
        if trigger.is_outbox_resend_due:
            trigger.is_outbox_resend_due, resend_before_ms = False, NEVER_MS
            self._auditor.request_pass()  # some shard has a new owner or epoch
        needs_commit = is_tick and sum(shard.count_tick() for shard in self._leases.shards.values())
        renew = bool(needs_commit) or (is_tick and not self._leases.single_coordinator)
        if trigger.is_renewal_due:
            trigger.is_renewal_due, renew = False, True
        await processor.run(loads, renew, resend_before_ms)
        if self._dispatcher.hints.is_enabled and self._leases.peers:
            priorities = [(route, priority) for route, priority, _ in self._dispatcher.list_heads()]
            if hint := self._dispatcher.hints.build_hint(priorities, resend=is_tick):
                await self._committer.flush()  # or a peer's task could overtake the last one sent
                self._channel.send(COORDINATORS_TOPIC, hint)

    async def _run_maintenance(self) -> None:
        now_s = asyncio.get_running_loop().time()
        self._cache.context.store_full_reason = await self.store.nearly_full()
        is_sample_due = self._health.tick_count % SAMPLE_INTERVAL_TICKS == 1
        if is_sample_due and 0 in self._leases.shards and hasattr(self.store, "sample_memory"):
            await self.store.sample_memory()  # for `perdure doctor`
        self._dispatcher.hints.expire_hints(now_s)
        self._publisher.expire_subscriptions(now_s)
        if self._health.tick_count % PRUNE_INTERVAL_TICKS == 0:
            shards = self._leases.shards.values()
            evicted_routes = {route for shard in shards for route in shard.evicted_task_counts}
            self._dispatcher.prune_queues(evicted_routes)
            self._cache.expire_waiters()

    def _set_timer(self) -> bool:
        """Sets the timer for the next deadline, or returns True if work is already due."""
        due_ms, now_ms = self._get_next_deadline_ms(), self._runtime.now_ms()
        if due_ms <= now_ms or self._scanner.needs_scan(now_ms):
            return True
        if self._packer.is_due(now_ms):
            return True
        if due_ms != NEVER_MS:
            self._trigger.set_timer(due_ms, now_ms)
        return False

    def _get_next_deadline_ms(self) -> int:
        cached_ms = self._cache.get_next_deadline_ms() or NEVER_MS
        return min(cached_ms, self._scanner.get_next_deadline_ms())
