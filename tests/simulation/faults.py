"""Injects faults. Each seed uses only a few types, so that rare combinations occur often enough."""

from perdure.shared.protocol.messages import BROADCAST_TOPIC, COORDINATORS_TOPIC
from tests.simulation.failpoints import Failpoint
from tests.simulation.network import NO_NETWORK_FAULTS, NetworkFaultRates

SERVICE_ROLES = ("coordinator", "decider", "worker")
COMMIT_FAILPOINTS = (Failpoint.BEFORE_COMMIT, Failpoint.AFTER_COMMIT, Failpoint.WHILE_PUBLISHING)
TIMEOUT_FAILPOINTS = (Failpoint.LOST_REPLY, Failpoint.LATE_REPLY, Failpoint.LATE_COMMIT)
MAX_FAULTS = 20
INVALID_FRAME = b"\x93\x01garbage"


class InjectedError(Exception):
    pass


class FaultInjector:
    def __init__(self, cluster):
        self.cluster = cluster
        self.random = cluster.random
        self.fault_count = 0
        self.max_clock_skew_ms = 0
        self.has_sent_invalid_frame = False
        self.has_rolled_back = False
        self._max_clock_offset_ms = 0
        self._pending_rule_error_count = 0

    def start(self, has_deploys):
        """Injects most faults shortly after a commit, because that is when work is in progress."""
        random = self.random
        self._enabled_faults = random.sample(FAULTS, random.randint(1, 5))
        self._enabled_faults += [FaultInjector.switch_build] * 2 * has_deploys
        self._fault_probability = random.choice((0.03, 0.1, 0.3))
        self.cluster.on_data_commit = self._maybe_schedule_fault
        if random.random() < 0.7:
            self._inject_fault(FaultInjector.degrade_network)

    def stop(self):
        """Ends the faults that have no duration, and sets every clock to the furthest ahead."""
        cluster = self.cluster
        cluster.on_data_commit, cluster.broker.fault_rates = None, NO_NETWORK_FAULTS
        self._pending_rule_error_count = 0
        cluster.clock_offset_ms = self._max_clock_offset_ms
        for node in cluster.nodes:
            node.failpoint, node.latency_factor = None, 1
            node.clock_offset_ms = cluster.clock_offset_ms

    def _maybe_schedule_fault(self):
        random = self.random
        if self.fault_count < MAX_FAULTS and random.random() < self._fault_probability:
            delay_s = random.choice((0, 0.05, 1)) * random.random()
            fault = random.choice(self._enabled_faults)
            self.cluster.call_later(delay_s, self._inject_fault, fault)

    def _inject_fault(self, fault):
        if self.cluster.on_data_commit is not None:  # None after `stop`
            self.fault_count += 1
            self.cluster.record_trace("fault", fault.__name__)
            fault(self)

    def _choose_duration_s(self):
        """Returns a duration that is often harmless, and often exceeds a lease or a timeout."""
        return self.random.choice((0.2, 2, 8)) * self.random.uniform(0.5, 1)

    def _sample_node(self, *role_names):
        """Returns a list of one random node, which is empty if no node is ready."""
        nodes = self.cluster.list_ready_nodes(*role_names)
        return [self.random.choice(nodes)] if nodes else []

    def _pause_node(self, node):
        self.cluster.record_trace("pause", node.name)
        node.pause()
        self.cluster.call_later(self._choose_duration_s(), node.resume)

    def _crash_node(self, node):
        self.cluster.crash_node(node, self.random.choice((0, 0.5, 3)))

    # Process faults

    def crash_process(self):
        for node in self._sample_node(*SERVICE_ROLES):
            self._crash_node(node)

    def crash_at_commit(self):
        for node in self._sample_node("coordinator"):
            node.set_failpoint(self.random.choice(COMMIT_FAILPOINTS), self._crash_node)

    def crash_on_send(self):
        for node in self._sample_node("decider", "worker"):
            node.set_failpoint(Failpoint.ON_SEND, self._crash_node)

    def pause_process(self):
        for node in self._sample_node(*SERVICE_ROLES, "client"):
            self._pause_node(node)

    def pause_at_commit(self):
        for node in self._sample_node("coordinator"):
            node.set_failpoint(self.random.choice(COMMIT_FAILPOINTS), self._pause_node)

    def restart_process(self):
        for node in self._sample_node(*SERVICE_ROLES):
            self.cluster.restart_node(node, self.random.choice((0, 0.5)))

    def restart_coordinator(self):
        for node in self._sample_node("coordinator"):
            self.cluster.restart_node(node, self.random.choice((0, 0.5)))

    def switch_build(self):
        """Deploys the other release, or rolls it back, on some of the deciders and workers."""
        cluster, random = self.cluster, self.random
        cluster.build_id = "2" if cluster.build_id == "1" else "1"
        for node in cluster.list_ready_nodes("decider", "worker"):
            if random.random() < 0.6:
                cluster.restart_node(node, random.choice((0, 0.5)))

    def slow_down_process(self):
        for node in self._sample_node(*SERVICE_ROLES, "client"):
            node.latency_factor = self.random.choice((5, 30))
            self.cluster.call_later(self._choose_duration_s(), setattr, node, "latency_factor", 1)

    def shift_clock(self):
        for node in self._sample_node("coordinator", "client"):
            shift_ms = self.random.choice((-3_000, -200, 200, 3_000, 20_000))
            node.clock_offset_ms += shift_ms
            self.max_clock_skew_ms += abs(shift_ms)
            self._max_clock_offset_ms = max(self._max_clock_offset_ms, node.clock_offset_ms)

    def fail_rule(self):
        self._pending_rule_error_count += 1

    def wrap_rules(self, apply_input):
        """Returns an `apply_input` that `fail_rule` can make raise after it has changed state."""

        def apply_and_maybe_raise(*arguments):
            apply_input(*arguments)
            if self._pending_rule_error_count and self.random.random() < 0.3:
                self._pending_rule_error_count -= 1
                raise InjectedError

        return apply_and_maybe_raise

    # Store faults

    def time_out_commit(self):
        for node in self._sample_node("coordinator"):
            node.set_failpoint(self.random.choice(TIMEOUT_FAILPOINTS))

    def disconnect_store(self):
        until_s = self.cluster.loop.time() + self._choose_duration_s()
        affects_all = self.random.random() < 0.5
        for node in self.cluster.nodes if affects_all else self._sample_node(*SERVICE_ROLES):
            node.store_down_until_s = until_s

    def roll_back_store(self):
        """Simulates a failover to a lagging replica, which no call or frame in flight survives."""
        cluster = self.cluster
        cluster.record_trace("rollback")
        cluster.store.roll_back(self.random.randint(1, 30), range(cluster.shard_count))
        cluster.store_generation += 1
        cluster.broker.wipe_frames()
        self.has_rolled_back = True

    def roll_back_shard(self):
        """Other shards, and frames in flight, still reflect the commits that one shard loses."""
        cluster, random = self.cluster, self.random
        cluster.record_trace("shard rollback")
        cluster.store.roll_back(random.randint(1, 30), [random.randrange(cluster.shard_count)])
        self.has_rolled_back = True

    # Broker faults

    def degrade_network(self):
        choice = self.random.choice
        probabilities = (choice((0, 0.05, 0.3)) for _ in range(3))
        self.cluster.broker.fault_rates = NetworkFaultRates(*probabilities, choice((0.1, 2, 12)))

    def partition_process(self):
        for node in self._sample_node(*SERVICE_ROLES, "client"):
            duration_s, is_detected = self._choose_duration_s(), self.random.random() < 0.5
            for member in node.group if self.random.random() < 0.7 else [node]:
                member.transport.start_outage(duration_s, is_detected)

    def wipe_broker(self):
        duration_s = self._choose_duration_s()
        self.cluster.broker.wipe_frames()
        for node in self.cluster.nodes:
            node.transport.start_outage(duration_s + self.random.random(), is_detected=True)

    def replay_requests(self):
        self.cluster.broker.replay_requests(0.3)

    def send_invalid_frame(self):
        self.has_sent_invalid_frame = True
        for node in self._sample_node("client"):
            topic = self.random.choice((COORDINATORS_TOPIC, BROADCAST_TOPIC))
            node.transport.send(topic, INVALID_FRAME)


FAULTS = (
    FaultInjector.crash_process,
    FaultInjector.crash_at_commit,
    FaultInjector.crash_on_send,
    FaultInjector.pause_process,
    FaultInjector.pause_at_commit,
    FaultInjector.restart_process,
    FaultInjector.restart_coordinator,
    FaultInjector.slow_down_process,
    FaultInjector.shift_clock,
    FaultInjector.fail_rule,
    FaultInjector.time_out_commit,
    FaultInjector.disconnect_store,
    FaultInjector.partition_process,
    FaultInjector.wipe_broker,
    FaultInjector.replay_requests,
    FaultInjector.send_invalid_frame,
)
