"""Receives messages, and handles those that are about the cluster rather than one workflow."""

import asyncio
from dataclasses import dataclass, field

from perdure.coordinator.cluster.member_registry import MemberState
from perdure.coordinator.fork_prefetcher import ForkPrefetcher
from perdure.coordinator.health_monitor import HealthMonitor
from perdure.coordinator.inbox import Inbox
from perdure.coordinator.index_scanner import IndexScanner
from perdure.coordinator.internal_messages import Input
from perdure.coordinator.matching import status_reports
from perdure.coordinator.matching.dispatcher import Dispatcher
from perdure.coordinator.publisher import Publisher
from perdure.shared.messaging.channel import REASSEMBLY_TIMEOUT_S
from perdure.shared.protocol import event_feed, messages
from perdure.shared.protocol.decisions import AnyDecision
from perdure.shared.protocol.messages import AnyMessage

# These are handled on arrival. Every other message waits in the inbox for a batch.
_CONTROL_TYPES = {
    messages.CoordinatorHeartbeat,
    messages.DecisionChunk,
    messages.DiscoveryRequest,
    messages.SidecarHeartbeat,
    messages.PriorityHint,
    messages.StatusRequest,
    messages.Subscribe,
}
_TYPES_SEEN_ON_ARRIVAL = {*_CONTROL_TYPES, messages.MemberHeartbeat}


@dataclass(slots=True)
class MessageHandler:
    health: HealthMonitor
    dispatcher: Dispatcher
    scanner: IndexScanner
    publisher: Publisher
    prefetcher: ForkPrefetcher
    inbox: Inbox
    # Those of a large result so far, by its nonce and the index of its next chunk.
    _decisions: dict[tuple[int, int], list[AnyDecision]] = field(default_factory=dict)

    def receive(self, sender: str, frame: list[AnyMessage]) -> None:
        health, now_s = self.health, asyncio.get_running_loop().time()
        if health.ticks_since_message and not self.publisher.channel.is_handling_direct_frame:
            if health.is_partitioned:
                health.trigger.is_rebalance_due = True
                health.trigger.request_batch()
            health.ticks_since_message = 0
        health.registry.record_message(sender, now_s)
        if not _TYPES_SEEN_ON_ARRIVAL.isdisjoint(map(type, frame)):
            for message in frame:
                self._handle_control_message(sender, message, now_s)
            frame = [message for message in frame if type(message) not in _CONTROL_TYPES]
        self.inbox.put(sender, self.prefetcher.withhold_forks(sender, frame))

    def handle_member_message(self, sender: str, message: Input) -> None:
        """Called within a batch, so that it follows the reports that the member sent before it."""
        registry, now_s = self.health.registry, asyncio.get_running_loop().time()
        member = registry.members.get(sender)
        if type(message) is messages.CapacityAvailable and member is not None:
            member.clear_full_flags()
        elif type(message) is messages.SlotUpdate and member is not None:
            registry.update_slots(member, message)
        if type(message) is not messages.MemberHeartbeat:
            return
        is_new = member is None or member.heartbeat is None
        message.announcement = None
        if message.build and message.build not in self.dispatcher.cache.context.builds.manifests:
            self.publisher.send(sender, messages.DiscoveryRequest())  # answered with its manifest
            if is_new:
                return
        if (member := registry.update(sender, message, now_s)) is None:
            return
        if message.state == "gone":
            self.inbox.put(sender, registry.remove_departed_member(member))
            return
        if is_new and message.role == "decider":
            self.scanner.retry_stuck = True  # the new decider may have fixed code
        self.publisher.send_acks(member)
        lost_tasks = registry.find_lost_tasks(member, message, now_s)
        if message.role == "worker":  # a task may yet arrive, so the worker must confirm its loss
            for lost in lost_tasks:
                self.publisher.send(sender, messages.CancelAttempt(lost.task_token, "unlisted"))
        else:
            self.inbox.put(sender, lost_tasks)
        self._resend_cancellations(member, sender)

    def _resend_cancellations(self, member: MemberState, address: str) -> None:
        for assignment in member.assignments.values():
            if assignment.is_cancelling:
                self.publisher.send(address, messages.CancelAttempt(assignment.task_token))

    def _add_chunk(self, sender: str, chunk: messages.DecisionChunk) -> None:
        result, nonce = chunk.result, chunk.result.task_token.nonce
        decisions = self._decisions.pop((nonce, chunk.index), None) if chunk.index else []
        if decisions is None:  # a duplicate, or the earlier chunks have expired
            return
        decisions += result.decisions
        if chunk.is_last:
            result.decisions = decisions
            self.inbox.put(sender, [result])
            return
        self._decisions[key := (nonce, chunk.index + 1)] = decisions
        asyncio.get_running_loop().call_later(REASSEMBLY_TIMEOUT_S, self._decisions.pop, key, None)
        self.publisher.send(sender, messages.DecisionChunkAck(nonce))

    def _handle_control_message(self, sender: str, message: AnyMessage, now_s: float) -> None:
        health, leases, trigger = self.health, self.health.leases, self.health.trigger
        match message:
            case messages.CoordinatorHeartbeat() if sender == leases.address:
                health.handle_echo(message)
            case messages.CoordinatorHeartbeat():
                router = self.publisher.router
                trigger.is_outbox_resend_due |= router.handle_heartbeat(sender, message)
                trigger.is_rebalance_due |= leases.handle_heartbeat(sender, message, now_s)
                if trigger.is_outbox_resend_due or trigger.is_rebalance_due:
                    trigger.request_batch()
            case messages.DiscoveryRequest() if sender != leases.address:
                self.publisher.send(sender, health.build_heartbeat())
            case messages.DecisionChunk():
                self._add_chunk(sender, message)
            case messages.SidecarHeartbeat():
                member = health.registry.record_sidecar_heartbeat(message.member, now_s)
                if member is not None and member.is_blocked:
                    self._resend_cancellations(member, sender)
            case messages.MemberHeartbeat():
                health.registry.record_heartbeat_arrival(sender, message.sequence_number)
            case messages.PriorityHint() if sender != leases.address:
                self.dispatcher.hints.handle_hint(sender, message, now_s)
                trigger.request_batch()
            case messages.StatusRequest(request_id):
                backlog = status_reports.compute_backlog(self.dispatcher, leases.shards.values())
                response = status_reports.build_response(request_id, health.registry, backlog)
                self.publisher.send(sender, response)
            case messages.Subscribe():
                self.publisher.subscribe(sender, message, now_s)
                for shard in leases.shards.values() if message.workflow_id is None else ():
                    shard.feed_ticks = event_feed.LIFETIME_TICKS
                    if shard.feed is None:
                        trigger.is_renewal_due = True
                        trigger.request_batch()
