"""A broker that drops, duplicates, delays and reorders frames at configurable rates."""

from collections import defaultdict
from typing import NamedTuple

import msgspec

from perdure.shared.messaging.channel import Envelope
from perdure.shared.protocol.messages import OutboxBatch
from perdure.shared.protocol.requests import ChangeRequest
from tests.simulation.failpoints import Failpoint


class NetworkFaultRates(NamedTuple):
    """The probability of each fault, for each frame and subscriber."""

    loss: float = 0.0
    duplication: float = 0.0
    delay: float = 0.0
    max_delay_s: float = 0.0


NO_NETWORK_FAULTS = NetworkFaultRates()


class SimulatedBroker:
    def __init__(self, cluster, latency_s):
        self.fault_rates = NO_NETWORK_FAULTS
        self.subscribers = defaultdict(list)  # address → transports
        self.last_delayed_delivery_s = 0.0
        self._cluster = cluster
        self._latency_s = latency_s
        self._generation = 0
        self._coordinator_frames = []

    def wipe_frames(self):
        """Drops every frame in flight."""
        self._generation += 1
        self.last_delayed_delivery_s = 0.0

    def replay_requests(self, probability=1):
        """Delivers to every coordinator, in random order, copies of requests sent at any time."""
        cluster, copies = self._cluster, []
        for frame in self._coordinator_frames:
            envelope = msgspec.msgpack.decode(frame, type=Envelope)
            # A broker never splits a frame, and the order of a batch depends on that.
            if requests := [
                message
                for message in envelope.messages
                if isinstance(message, ChangeRequest | OutboxBatch)
            ]:
                copies.append(msgspec.msgpack.encode(Envelope(envelope.sender, requests)))
        for frame in cluster.random.sample(copies, round(probability * len(copies))):
            for node in cluster.list_ready_nodes("coordinator"):
                self._schedule_delivery(self._latency_s, node.transport, frame)

    def publish(self, sender, address, frame):
        if address.startswith("coordinator-") and sender.role_name in ("client", "coordinator"):
            self._coordinator_frames.append(frame)
        random, rates = self._cluster.random.random, self.fault_rates
        for transport in self.subscribers.get(address, ()):
            if not transport.node.is_alive:
                continue
            delay_s = self._latency_s * max(sender.latency_factor, transport.node.latency_factor)
            if rates is not NO_NETWORK_FAULTS:
                if random() < rates.duplication:
                    self._schedule_delayed_delivery(transport, frame)
                if random() < rates.loss:
                    continue
                if random() < rates.delay:
                    self._schedule_delayed_delivery(transport, frame)
                    continue
            self._schedule_delivery(delay_s, transport, frame)

    def _schedule_delayed_delivery(self, transport, frame):
        delay_s = self.fault_rates.max_delay_s * self._cluster.random.random() ** 3
        delivery_s = self._cluster.loop.time() + delay_s
        self.last_delayed_delivery_s = max(self.last_delayed_delivery_s, delivery_s)
        self._schedule_delivery(delay_s, transport, frame)

    def _schedule_delivery(self, delay_s, transport, frame):
        delivery = self._deliver_frame, transport, frame, self._generation
        self._cluster.call_later(delay_s, *delivery, context=transport.node.context)

    def _deliver_frame(self, transport, frame, generation):
        if generation == self._generation and transport.is_connected():
            transport.on_frame(frame)


class SimulatedTransport:
    """One node's connection to the broker."""

    def __init__(self, cluster, node):
        self.node = node
        self._cluster = cluster
        self._addresses = ()
        self._outage_count = 0  # outages can overlap

    def is_connected(self):
        return bool(self._addresses) and not self._outage_count

    def start_outage(self, duration_s, is_detected):
        """An undetected outage is a black hole: `on_reconnect` is not called when it ends."""
        self._outage_count += 1
        self._cluster.call_later(duration_s, self._end_outage, is_detected)

    def _end_outage(self, is_detected):
        self._outage_count -= 1
        if is_detected and self.is_connected():
            self._cluster.loop.call_soon(self._on_reconnect, context=self.node.context)

    async def open(self, addresses, on_frame, on_reconnect):
        self.on_frame, self._on_reconnect = on_frame, on_reconnect
        self._addresses = tuple(dict.fromkeys(addresses))
        for address in self._addresses:
            self._cluster.broker.subscribers[address].append(self)

    def send(self, address, frame):
        node, cluster = self.node, self._cluster
        if node.failpoint is Failpoint.ON_SEND and cluster.random.random() < 0.5:
            node.trigger_failpoint()
        if node.is_alive and self.is_connected():
            cluster.record_trace("send", node.name, address, frame)
            cluster.broker.publish(node, address, frame)

    def set_aside(self, frame):
        pass

    async def close(self):
        addresses, self._addresses = self._addresses, ()
        for address in addresses:
            self._cluster.broker.subscribers[address].remove(self)
