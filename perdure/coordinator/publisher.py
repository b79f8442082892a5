"""Sends the messages of a commit after it succeeds, and the decision tasks that need none."""

from typing import cast

from msgspec import Raw

from perdure.coordinator.cluster.member_registry import MemberRegistry, MemberState
from perdure.coordinator.inbox import Inbox
from perdure.coordinator.internal_messages import Input
from perdure.coordinator.state.pending_changes import PendingChanges
from perdure.shared.hooks import observers
from perdure.shared.messaging.channel import MessageChannel
from perdure.shared.messaging.router import Router
from perdure.shared.protocol import messages
from perdure.shared.protocol.events import AnyEvent
from perdure.shared.protocol.streams import StreamEntry

MAX_PENDING_ACKS = 512
SUBSCRIPTION_DURATION_S = 5.0
MAX_PUBLISHED_STREAM_BYTES = 256 * 1024  # subscribers read a larger append from the store


class Publisher:
    def __init__(self, channel: MessageChannel, registry: MemberRegistry, inbox: Inbox) -> None:
        self.channel = channel
        self.router = Router(channel)
        self._registry = registry
        self._inbox = inbox
        self._local_messages: list[Input] = []
        # By workflow id, or None for all workflows: each subscriber's expiry time.
        self._subscriptions: dict[str | None, dict[str, float]] = {}
        # By workflow id, and then by stream name and address: the expiry time.
        self._stream_subscriptions: dict[str, dict[tuple[str, str], float]] = {}
        self._ack_receivers: dict[str, None] = {}  # members whose acks are sent with this batch

    def send(self, address: str, message: messages.AnyMessage) -> None:
        if address == self.channel.address:
            self._local_messages.append(message)
        else:
            self.channel.send(address, message)

    def send_early_tasks(self, tasks: list[tuple[str, messages.DecisionTask]]) -> None:
        for address, task in tasks:
            self.channel.send(address, task)
        self.channel.flush()

    def send_outbox_batch(self, batch: messages.OutboxBatch, ticks: dict[int, int]) -> None:
        """`ticks` must precede the commit, or a paused former owner could renew a stale batch."""
        if owner := self.router.get_owner(batch.target):
            batch.tick = self.router.get_tick(batch.target, ticks)
            self.send(owner, batch)

    def publish(self, workflow_id: str, changes: PendingChanges) -> None:
        for address, message in changes.messages:
            if type(message) is messages.ActivityTask:
                self._ack_receivers[address] = None
            elif type(message) is messages.CancelAttempt:
                member = self._registry.members.get(address)
                if member and (assignment := member.assignments.get(message.task_token.nonce)):
                    assignment.is_cancelling = True
            self.send(address, message)
        for address, nonce in changes.result_acks:
            self._buffer_ack(address, nonce)
        if self._subscriptions:
            self._notify_subscribers(workflow_id, changes)
        if (changes.streams or changes.closed_runs) and workflow_id in self._stream_subscriptions:
            self._notify_stream_subscribers(workflow_id, changes)
        for observer in observers:
            for run in changes.closed_runs:
                observer.on_run_closed(run)

    def flush(self) -> None:
        for address in self._ack_receivers:
            if member := self._registry.members.get(address):
                self.send_acks(member)
        self._ack_receivers.clear()
        if self._local_messages:
            self._inbox.put(self.channel.address, self._local_messages)
            self._local_messages = []
        self.channel.flush()

    def send_acks(self, member: MemberState) -> None:
        if member.pending_acks:
            self.channel.send(member.address, messages.ResultAck(member.pending_acks))
            member.pending_acks = []

    def subscribe(self, address: str, request: messages.Subscribe, now_s: float) -> None:
        workflow_id, name = request.workflow_id, request.stream_name
        end_s = now_s + SUBSCRIPTION_DURATION_S
        if workflow_id is None or name is None:
            self._subscriptions.setdefault(workflow_id, {})[address] = end_s
            return
        expiries = self._stream_subscriptions.setdefault(workflow_id, {})
        if request.is_new or (name, address) not in expiries:  # it may have missed a commit
            self.channel.send(address, messages.StreamCommitted(workflow_id, name))
        expiries[name, address] = end_s

    def expire_subscriptions(self, now_s: float) -> None:
        self._subscriptions = _filter_unexpired(self._subscriptions, now_s)
        self._stream_subscriptions = _filter_unexpired(self._stream_subscriptions, now_s)

    def _buffer_ack(self, address: str, nonce: int) -> None:
        """Buffers the ack until the member's next task or heartbeat, to save a frame.

        It is sent with this batch if the member is draining or has MAX_PENDING_ACKS buffered.
        """
        member = self._registry.members.get(address)
        if member is None:
            self.channel.send(address, messages.ResultAck([nonce]))
            return
        member.pending_acks.append(nonce)
        if not member.capacities or len(member.pending_acks) >= MAX_PENDING_ACKS:
            self._ack_receivers[address] = None

    def _notify_subscribers(self, workflow_id: str, changes: PendingChanges) -> None:
        addresses = self._subscriptions.get(None, {}) | self._subscriptions.get(workflow_id, {})
        for offset, (run_id, _, events) in enumerate(changes.appends if addresses else ()):
            encoded = cast("list[AnyEvent]", [Raw(event) for event in events])
            feed_index = None if changes.feed_index is None else changes.feed_index + offset
            message = messages.EventsCommitted(workflow_id, run_id, encoded, feed_index)
            for address in addresses:
                self.channel.send(address, message)

    def _notify_stream_subscribers(self, workflow_id: str, changes: PendingChanges) -> None:
        published: dict[str, messages.StreamCommitted] = {}  # by stream name
        for (run_id, name), stream in (changes.streams or {}).items():
            published[name] = message = messages.StreamCommitted(workflow_id, name)
            if sum(map(len, stream.entries)) <= MAX_PUBLISHED_STREAM_BYTES:
                message.run_id, message.first_index = run_id, stream.previous_entry_count
                message.discard_count = stream.previous_discard_count + len(stream.discards)
                message.entries = cast("list[StreamEntry]", [Raw(e) for e in stream.entries])
        for name, address in self._stream_subscriptions[workflow_id]:
            if changes.closed_runs:
                self.channel.send(address, messages.StreamCommitted(workflow_id, name))
            elif name in published:
                self.channel.send(address, published[name])


def _filter_unexpired[Topic, Subscriber](
    subscriptions: dict[Topic, dict[Subscriber, float]], now_s: float
) -> dict[Topic, dict[Subscriber, float]]:
    return {
        topic: live
        for topic, expiries in subscriptions.items()
        if (live := {key: end_s for key, end_s in expiries.items() if end_s > now_s})
    }
