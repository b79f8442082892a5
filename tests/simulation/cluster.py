"""The simulated deployment: a store, a broker, and one or more nodes for each role."""

import asyncio
import contextvars
import functools
import hashlib
import itertools
from random import Random

import msgspec

from perdure.activity_worker.worker import Worker
from perdure.coordinator import Coordinator
from perdure.coordinator.state.cache import DEFAULT_CAPACITY
from perdure.decider import Decider
from perdure.shared.builds.announcement import create_announcement
from perdure.shared.config.settings import ROLE_NAMES
from perdure.shared.payloads.payload_processor import PayloadProcessor
from perdure.shared.runtime import Runtime
from perdure.shared.store import StoreError
from perdure.shared.transport.direct import DirectTransport
from perdure.shared.transport.hub import Hub
from perdure.starter import Client
from tests.simulation.loop import SimulatedProcess
from tests.simulation.network import SimulatedBroker, SimulatedTransport
from tests.simulation.store import MemoryStore, StoreConnection
from tests.support.checkers.invariants import build_app
from tests.support.releases import RELEASES

EPOCH_MS = 1_800_000_000_000
CLIENT_TIMEOUT_S = 3_600
COLOCATED_ROLES = (ROLE_NAMES, ROLE_NAMES, ("coordinator", "worker"), ("decider", "worker"))

_encode_msgpack = msgspec.msgpack.Encoder().encode


@functools.cache
def get_announcement(build_id):
    """The key is constant, so that a trace does not depend on the source files."""
    announcement = create_announcement(build_app(RELEASES[build_id]))
    return msgspec.structs.replace(announcement, key=f"{build_id}/0", code_digest=build_id)


class SlowPayloadProcessor(PayloadProcessor):
    """Adds the latency of blob storage, but leaves payloads unchanged for the checkers to read."""

    def __init__(self, random):
        super().__init__()
        self.is_passthrough = False
        self._random = random

    async def encode_payloads(self, record, *readers):
        await asyncio.sleep(0.1 * self._random.random() ** 4)
        return record

    decode_payloads = encode_payloads


class Node(SimulatedProcess):
    """One role, with its own clock, store connection and transport.

    The roles of a `group` are one process, as in `perdure node`: they pause and crash together.
    """

    def __init__(self, cluster, role_name, name, group, build_id):
        super().__init__(name)
        self.group = group
        self.role_name = role_name
        self.build_id = build_id or cluster.build_id
        self.role = None  # set once the role has started
        self.is_stopping = False
        self.is_replaced = False
        self.latency_factor = 1
        self.clock_offset_ms = cluster.clock_offset_ms
        self.store_down_until_s = 0.0
        self.failpoint = self._failpoint_action = None
        self.store = StoreConnection(cluster, self)
        self.transport = SimulatedTransport(cluster, self)
        self.runtime = Runtime(
            lambda: cluster.now_ms() + self.clock_offset_ms, Random(cluster.random.getrandbits(64))
        )

    def pause(self):
        for node in self.group:
            SimulatedProcess.pause(node)

    def resume(self):
        for node in self.group:
            SimulatedProcess.resume(node)

    def kill(self):
        for node in self.group:
            SimulatedProcess.kill(node)

    def set_failpoint(self, failpoint, action=lambda node: None):
        """Calls `action` with this node, once, when the node reaches `failpoint`."""
        self.failpoint, self._failpoint_action = failpoint, action

    def trigger_failpoint(self):
        self.failpoint = None
        self._failpoint_action(self)


class SimulatedCluster:
    def __init__(self, loop, random, on_trace=None):
        self.loop = loop
        self.random = random
        self.nodes = []
        self.build_id = "1"  # of the deciders and workers that start from now on
        self.clock_offset_ms = 0
        self.on_data_commit = None  # called on each commit that does more than renew a lease
        self.digest = hashlib.sha256()
        self._on_trace = on_trace
        self._node_numbers = itertools.count(1)
        self._simulator_context = contextvars.Context()  # belongs to no process

        choice = random.choice
        self.store = MemoryStore()
        self.store_generation = 0  # incrementing it fails every store call in flight
        self.store_latency_s = choice((0.0005, 0.005, 0.03))
        self.broker = SimulatedBroker(self, choice((0.0002, 0.003, 0.02)))
        self.shard_count = choice((1, 2, 3, 4))
        self.node_counts = {
            "coordinator": choice((1, 2, 2, 3)),
            "decider": choice((1, 2)),
            "worker": choice((1, 2)),
            "client": choice((1, 1, 2)),
        }
        self.single_coordinator = self.node_counts["coordinator"] == 1 and random.random() < 0.4
        self.cache_capacity = choice((0, 8, 20, DEFAULT_CAPACITY))
        self.has_slow_payloads = random.random() < 0.15
        # Each process of the first of these roles also runs the others.
        self.colocated_roles = choice(COLOCATED_ROLES) if random.random() < 0.35 else ()

    def now_ms(self):
        return EPOCH_MS + int(1000 * self.loop.time())

    def record_trace(self, *entry):
        self.digest.update(_encode_msgpack((self.loop.time(), entry)))
        if self._on_trace is not None:
            self._on_trace(self.loop.time(), *entry)

    def call_later(self, delay_s, callback, *args, context=None):
        """Runs `callback` even if the calling process or attempt is paused or ends meanwhile."""
        # A worker patches `loop.call_later`, and would cancel the callback with the attempt.
        context = context or self._simulator_context
        type(self.loop).call_at(
            self.loop, self.loop.time() + delay_s, callback, *args, context=context
        )

    def list_ready_nodes(self, *role_names):
        return [
            node
            for node in self.nodes
            if node.role_name in role_names and node.role and node.is_alive and not node.is_stopping
        ]

    async def start(self):
        for role_name, count in self.node_counts.items():
            count -= role_name in self.colocated_roles[1:]
            await asyncio.gather(*(self.start_node(role_name) for _ in range(count)))

    def start_node(self, role_name, build_id=None):
        group, is_colocated = [], role_name in self.colocated_roles[:1]
        for name in self.colocated_roles if is_colocated else [role_name]:
            group.append(Node(self, name, f"{name}{next(self._node_numbers)}", group, build_id))
            self.record_trace("start", group[-1].name)
        self.nodes += group
        return group[0].create_task(self._start_roles(group))

    def crash_node(self, node, downtime_s):
        if node.is_alive:
            self.record_trace("crash", node.name)
            node.kill()
            self._replace_node(node, downtime_s, node.build_id)  # a crash is not a deploy

    def restart_node(self, node, downtime_s):
        """Stops `node` gracefully. Only a single coordinator's replacement waits for it to exit."""

        async def stop_role(node):
            if node.role_name == "worker":
                await node.role.drain(self.random.choice((0.1, 2)))
            await node.role.stop()

        async def stop_process():
            for member in reversed(node.group):
                await member.create_task(stop_role(member))
            node.kill()
            self._replace_node(node, downtime_s)

        if node.is_stopping:
            return
        self.record_trace("stop", node.name)
        for member in node.group:
            member.is_stopping = True
        if not (self.single_coordinator and node.group[0].role_name == "coordinator"):
            self._replace_node(node, downtime_s)
        node.create_task(stop_process())

    def _replace_node(self, node, downtime_s, build_id=None):
        first = node.group[0]
        if not first.is_replaced:
            first.is_replaced = True
            self.call_later(downtime_s, self.start_node, first.role_name, build_id)

    async def _start_roles(self, group):
        hub, roles = Hub(), []

        async def start_role(node):
            transport = DirectTransport(hub, node.transport) if len(group) > 1 else node.transport
            roles.append(role := self._build_role(node, transport))
            await (role.open() if node.role_name == "client" else role.start())

        try:
            for node in group:
                await node.create_task(start_role(node))
        except StoreError:  # a real process would exit, and its supervisor would restart it
            self.crash_node(group[0], 0.5)
        else:
            for node, role in zip(group, roles, strict=True):
                node.role = role

    def _build_role(self, node, transport):
        random = self.random
        dependencies = node.store, transport, node.runtime
        processor = SlowPayloadProcessor(random) if self.has_slow_payloads else PayloadProcessor()
        member_options = {"name": node.name, "payload_processor": processor}
        member_options["announcement"] = get_announcement(node.build_id)
        app = build_app(RELEASES[node.build_id])
        match node.role_name:
            case "coordinator":
                return Coordinator(
                    *dependencies,
                    name=node.name,
                    shards=self.shard_count,
                    single_coordinator=self.single_coordinator,
                    capacity=self.cache_capacity,
                )
            case "decider":
                verify = random.random() < 0.1
                decider = Decider(app, *dependencies, verify=verify, **member_options)
                decider.cache.max_runs = random.choice((1, 3, 100, 100))
                return decider
            case "worker":
                member_options["concurrency"] = random.choice((1, 3, 20))
                return Worker(app, transport, node.runtime, **member_options)
        return Client(*dependencies, payload_processor=processor, timeout_s=CLIENT_TIMEOUT_S)

    async def close(self):
        """Unwinds every coroutine now, or the garbage collector would do so during a later seed."""
        self._on_trace = None
        self.start_node = lambda *_: None
        for node in self.nodes:
            await node.transport.close()
            node.is_alive, node.failpoint = True, None
            node.resume()
        while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in tasks:
                task.cancel()
            await asyncio.sleep(0.01)
        for node in self.nodes:
            if node.role_name == "decider" and node.role:
                node.role.cache.clear()
