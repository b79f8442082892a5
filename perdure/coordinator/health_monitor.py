"""This coordinator's health, and the heartbeats that announce it and test the broker."""

import asyncio
from dataclasses import dataclass

from perdure.coordinator.batch_trigger import BatchTrigger
from perdure.coordinator.cluster.leases import Leases
from perdure.coordinator.cluster.member_registry import MemberRegistry
from perdure.coordinator.inbox import Inbox
from perdure.coordinator.publisher import Publisher
from perdure.shared.protocol.messages import BROADCAST_TOPIC, CoordinatorHeartbeat, DiscoveryRequest
from perdure.shared.runtime import Timing


@dataclass(slots=True)
class HealthMonitor:
    name: str
    timing: Timing
    leases: Leases
    registry: MemberRegistry
    publisher: Publisher
    inbox: Inbox
    trigger: BatchTrigger
    is_store_down: bool = False
    is_stopping: bool = False
    tick_count: int = 0  # heartbeat intervals since the start
    ticks_since_message: int = 0
    _sequence_number: int = 0
    _awaited_echo: int = 0  # the sequence number of a heartbeat that the broker has yet to return

    @property
    def is_partitioned(self) -> bool:
        elapsed_s = self.ticks_since_message * self.timing.heartbeat_interval_s
        return elapsed_s > self.timing.lease_duration_s and not self.leases.single_coordinator

    @property
    def is_healthy(self) -> bool:
        return not (self.is_store_down or self.is_partitioned or self.is_stopping)

    async def run(self) -> None:
        loop, interval_s = asyncio.get_running_loop(), self.timing.heartbeat_interval_s
        if self.leases.single_coordinator and self.timing.discovery_timeout_s < interval_s:
            await asyncio.sleep(self.timing.discovery_timeout_s)
            self.inbox.put("", self.registry.expire_members(include_undiscovered=True))
        while True:
            start_s = loop.time()
            await asyncio.sleep(interval_s)
            if self._awaited_echo or loop.time() - start_s > 1.5 * interval_s:
                self.record_unreachable()
            self.tick_count += 1
            self.ticks_since_message += 1
            self.broadcast_heartbeat()
            self._awaited_echo = self._sequence_number
            self.trigger.is_maintenance_due = True
            self.trigger.request_batch()

    def record_unreachable(self) -> None:
        """Records that members' reports may have been unable to arrive until now."""
        self.trigger.context.reachable_since_ms = self.trigger.context.runtime.now_ms()

    def build_heartbeat(self) -> CoordinatorHeartbeat:
        self._sequence_number += 1
        epochs = {index: shard.fence.epoch for index, shard in self.leases.shards.items()}
        status = self.leases.shard_count, epochs, not self.is_healthy
        ticks = self.leases.get_committed_ticks()
        return CoordinatorHeartbeat(self._sequence_number, self.name, *status, shard_ticks=ticks)

    def broadcast_heartbeat(self) -> None:
        heartbeat, router = self.build_heartbeat(), self.publisher.router
        self.trigger.is_outbox_resend_due |= router.handle_heartbeat(self.leases.address, heartbeat)
        self.publisher.send(BROADCAST_TOPIC, heartbeat)

    def discover_cluster(self) -> None:
        self.broadcast_heartbeat()
        self.publisher.send(BROADCAST_TOPIC, DiscoveryRequest(include_members=True))

    def handle_reconnect(self) -> None:
        self.registry.reset_missed_heartbeats()
        self.record_unreachable()
        self.ticks_since_message = 0
        self.trigger.is_rebalance_due = self.trigger.is_outbox_resend_due = True
        self.discover_cluster()
        self.trigger.request_batch()

    def handle_echo(self, heartbeat: CoordinatorHeartbeat) -> None:
        """A member misses a heartbeat only in an interval in which the broker delivered ours."""
        if 0 < self._awaited_echo <= heartbeat.sequence_number:
            self._awaited_echo = 0
            self.registry.count_missed_heartbeat()
            self.inbox.put("", self.registry.expire_members())
