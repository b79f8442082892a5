"""Runs one seed: a fault phase, a recovery phase in which all work must finish, then the checks."""

import asyncio
import contextlib
import gc
import logging
import re
import traceback
from collections import Counter
from dataclasses import dataclass, field
from random import Random
from unittest import mock

from perdure.coordinator.cluster.member_registry import MemberRegistry
from perdure.coordinator.rules import input_handlers
from perdure.shared.protocol import keys, requests
from perdure.shared.protocol.task_tokens import encode_token
from perdure.shared.protocol.value_types import OPEN_STATUSES
from tests.simulation.cluster import SimulatedCluster
from tests.simulation.config_overrides import apply_random_overrides
from tests.simulation.faults import FaultInjector, InjectedError
from tests.simulation.loop import LivelockError, VirtualLoop, current_process
from tests.simulation.reload_check import patch_in_reload_check
from tests.simulation.send_check import patch_in_send_check
from tests.simulation.watch_check import NamespaceWatcher
from tests.support.checkers import operation_log, workloads
from tests.support.checkers.invariants import Invariant, Violation, check_invariants
from tests.support.checkers.snapshot import take_snapshot
from tests.support.releases import workloads as release_workloads

RECOVERY_TIMEOUT_S = 240
IDLE_CHECK_INTERVAL_S = 0.5
POISON_PROBABILITY = 0.03
DEPLOY_PROBABILITY = 0.3
WATCH_PROBABILITY = 0.2
REPLAY_PROBABILITY = 0.3
REPLAY_LIFETIME_TICKS = 3
ROLLBACK_PROBABILITY = 0.08
PARTIAL_ROLLBACK_PROBABILITY = 0.5  # that a rollback affects only one shard
AUDIT_DELAY_S = 5
INVARIANTS_AFTER_ROLLBACK = (Invariant.ONE_HISTORY, Invariant.LIVE, Invariant.STATELESS)

# Prefixes of the errors that a role is expected to log after a fault.
ROLLBACK_LOG_PREFIX = "the store went back in time"
STORE_OUTAGE_LOG_PREFIX = "the store is failing"
INVALID_FRAME_LOG_PREFIX = "set aside an undecodable"
# A failure of the app's own code is logged with its exception. The checkers judge its outcome.
APP_FAILURE_LOG_PATTERN = re.compile(r"activity \S+ failed: |workflow '[^']*' is stuck: ")

_WORK_INDEXES = {keys.BUSY_INDEX, keys.DUE_INDEX, *map(keys.build_status_index_key, OPEN_STATUSES)}


@dataclass
class SimulationResult:
    seed: int
    digest: str = ""
    violations: list = field(default_factory=list)
    counts: Counter = field(default_factory=Counter)


def simulate_seed(seed, on_trace=None):
    """`on_trace` is called with the time and the fields of each trace entry."""
    simulation = Simulation(seed, on_trace)
    with apply_random_overrides(simulation.random):
        return simulation.run(simulation.run_workloads())


def simulate_script(script, **settings):
    """Runs `await script(cluster, client)` on one node of each role, with no random faults.

    `settings` override attributes of the `SimulatedCluster`.
    """
    simulation = Simulation(0, None)
    defaults = {
        "node_counts": dict.fromkeys(simulation.cluster.node_counts, 1),
        "shard_count": 1,
        "single_coordinator": False,
        "colocated_roles": (),
        "has_slow_payloads": False,
    }
    with mock.patch.multiple(simulation.cluster, **defaults | settings):
        return simulation.run(simulation.run_script(script))


class Simulation:
    def __init__(self, seed, on_trace):
        self.result = SimulationResult(seed)
        self.loop = VirtualLoop(self._handle_loop_error)
        self.random = Random(seed)
        self.cluster = SimulatedCluster(self.loop, self.random, on_trace)
        self.faults = FaultInjector(self.cluster)
        self._client_tasks = {}
        self._has_logged_rollback = False
        self._is_closed = False

    def run(self, coroutine):
        log = operation_log.OperationLog(self.cluster.now_ms, self._crash_current_node)
        apply_input = self.faults.wrap_rules(input_handlers.apply_input)
        with (
            _disable_garbage_collection(),
            _record_reassignments(),
            _redirect_logs(self._handle_log_record),
            mock.patch.object(operation_log, "current", log),
            mock.patch.object(input_handlers, "apply_input", apply_input),
            patch_in_reload_check(self.cluster.store, self._report_violation),
            patch_in_send_check(self.cluster.store, self._report_violation),
        ):
            try:
                self.loop.run_until_complete(coroutine)
            except LivelockError as error:
                self._report_violation(Invariant.LIVE, str(error))
            finally:
                self._close()
        return self.result

    async def run_workloads(self):
        cluster, random = self.cluster, self.random
        await cluster.start()
        watcher = NamespaceWatcher(cluster) if random.random() < WATCH_PROBABILITY else None
        if watcher:
            await watcher.start()
        selected = [random.choice(workloads.WORKLOADS) for _ in range(random.randint(3, 8))]
        if random.random() < POISON_PROBABILITY:
            selected.append(workloads.run_poison_workload)
        has_deploys = random.random() < DEPLOY_PROBABILITY
        selected += random.choices(release_workloads.WORKLOADS, k=4 * has_deploys)
        start_window_s = random.choice((0.1, 2, 8))
        for index, workload in enumerate(selected):
            id = f"{workloads.get_workload_name(workload)}{index}"
            self._start_workload(workload, id, start_window_s * random.random())
        has_rollback = random.random() < ROLLBACK_PROBABILITY and not cluster.single_coordinator
        fault_phase_s = (
            start_window_s * random.random() if has_rollback else random.choice((3, 15, 40))
        )
        self.faults.start(has_deploys)
        await asyncio.wait(self._client_tasks.values(), timeout=fault_phase_s)
        if has_rollback:
            await self._roll_back()
        self.faults.stop()
        cluster.record_trace("recovery")
        if has_deploys:  # a run may need either build
            for cluster.build_id, role_name in ("1", "decider"), ("2", "decider"), ("2", "worker"):
                cluster.start_node(role_name)
        await self._wait_until_idle()
        if has_rollback:
            # A limiter that is not cached finds a leaked permit when it is next used.
            self._start_workload(workloads.use_every_limit, "limits", 0)
            await self._wait_until_idle()
        if not has_rollback and random.random() < REPLAY_PROBABILITY:
            await self._replay_requests_until_expiry()
        for detail in await watcher.list_violations() if watcher and not has_rollback else ():
            self._report_violation(Invariant.WATCHES, detail)
        await self._check_final_state()

    async def run_script(self, script):
        await self.cluster.start()
        [node] = self.cluster.list_ready_nodes("client")
        task = node.create_task(script(self.cluster, node.role))
        await asyncio.wait_for(task, RECOVERY_TIMEOUT_S)
        await self._wait_until_idle()
        await self._check_final_state()

    def _close(self):
        self.result.digest = self.cluster.digest.hexdigest()
        self.result.counts["simulated seconds"] = round(self.loop.time())
        self.result.counts["faults"] = self.faults.fault_count
        self._is_closed = True
        with contextlib.suppress(LivelockError):
            self.loop.run_until_complete(self.cluster.close())

    def _report_violation(self, invariant, detail):
        if not self._is_closed:
            self.result.violations.append(Violation(invariant, detail))

    def _crash_current_node(self):
        self.cluster.crash_node(current_process.get(), 0.5)

    def _handle_log_record(self, record):
        if self._is_closed or (record.exc_info and record.exc_info[0] is InjectedError):
            return
        message, node = record.getMessage(), current_process.get()
        self.cluster.record_trace("log", node and node.name, message)
        if APP_FAILURE_LOG_PATTERN.match(message):
            return
        is_expected = message.startswith(STORE_OUTAGE_LOG_PREFIX) or (
            self.faults.has_sent_invalid_frame and message.startswith(INVALID_FRAME_LOG_PREFIX)
        )
        if message.startswith(ROLLBACK_LOG_PREFIX):
            self._has_logged_rollback, is_expected = True, self.faults.has_rolled_back
        if record.exc_info or (record.levelno >= logging.ERROR and not is_expected):
            self._report_violation(Invariant.CONTAINED, logging.Formatter().format(record))

    def _handle_loop_error(self, context):
        error = context.get("exception")
        lines = traceback.format_exception(error) if error else []
        self._report_violation(Invariant.CONTAINED, "".join([context["message"], "\n", *lines]))

    def _start_workload(self, workload, id, delay_s):
        node = self.random.choice(self.cluster.list_ready_nodes("client"))
        random = Random(self.random.getrandbits(64))

        async def run_workload():
            await asyncio.sleep(delay_s)
            try:
                await workload(node.role, id, random)
            except Exception:
                if not self.faults.has_rolled_back:
                    detail = f"{id} raised {traceback.format_exc()}"
                    self._report_violation(Invariant.CONTAINED, detail)

        self._client_tasks[id] = node.create_task(run_workload())

    async def _roll_back(self):
        self.faults.stop()
        self.result.counts["rollbacks"] += 1
        if self.random.random() < PARTIAL_ROLLBACK_PROBABILITY:
            self.faults.roll_back_shard()
            await asyncio.sleep(AUDIT_DELAY_S)  # the coordinators seem idle until they notice
        else:
            self.faults.roll_back_store()
            await asyncio.sleep(1)
        for task in self._client_tasks.values():
            task.cancel()

    async def _replay_requests_until_expiry(self):
        """Delivers old requests again while their records expire, and once more afterwards."""
        cluster, expiry_deadline_s = self.cluster, self.loop.time() + RECOVERY_TIMEOUT_S
        first_index, indexes = len(cluster.store.journal), cluster.store.indexes
        with mock.patch.object(requests, "LIFETIME_TICKS", REPLAY_LIFETIME_TICKS):
            for probability in 1, 0.3, 0.3:
                cluster.broker.replay_requests(probability)
                await asyncio.sleep(2 * self.random.random())
            await asyncio.sleep(REPLAY_LIFETIME_TICKS)
            while any(entries for (_, key), entries in indexes.items() if key == keys.EXPIRY_INDEX):
                if self.loop.time() > expiry_deadline_s:
                    self._report_violation(Invariant.LIVE, "a deduplication record never expires")
                    break
                await asyncio.sleep(IDLE_CHECK_INTERVAL_S)
            cluster.broker.replay_requests()
            await asyncio.sleep(1)
            await self._wait_until_idle()
        for commit in cluster.store.journal[first_index:]:
            for key, *_ in commit.appends + commit.drops:
                self._report_violation(Invariant.FINAL, f"a late copy of a request changed {key}")

    async def _wait_until_idle(self):
        deadline_s, tasks = self.loop.time() + RECOVERY_TIMEOUT_S, self._client_tasks
        while pending_work := self._describe_pending_work():
            if self.loop.time() > deadline_s:
                detail = f"{RECOVERY_TIMEOUT_S} s after the faults stopped, {pending_work}"
                self._report_violation(Invariant.LIVE, detail)
                return
            if self.faults.has_rolled_back and all(task.done() for task in tasks.values()):
                node = self.cluster.list_ready_nodes("client")[0]
                tasks["cleanup"] = node.create_task(workloads.finish_open_workflows(node.role))
            await asyncio.sleep(IDLE_CHECK_INTERVAL_S)

    def _describe_pending_work(self):
        """Returns None if the cluster is idle."""
        cluster = self.cluster
        if running_ids := [id for id, task in self._client_tasks.items() if not task.done()]:
            return f"the workloads {running_ids} are still running"
        if cluster.broker.last_delayed_delivery_s > self.loop.time():
            return "delayed frames are still in flight"
        for (_, key), entries in cluster.store.indexes.items():
            if entries and (key in _WORK_INDEXES or key.startswith("parked:")):
                return f"the index {key} still has {sorted(entries)}"
        for node in cluster.list_ready_nodes("decider", "worker"):
            if task_tokens := node.role.list_task_tokens():
                return f"{node.name} still has the tasks {task_tokens}"
        for node in cluster.list_ready_nodes("coordinator"):
            if backlog := [
                row for row in node.role.compute_backlog() if row.waiting or row.running
            ]:
                return f"{node.name} still has the backlog {backlog}"
            cache, members = node.role._cache, node.role._registry.members.values()
            if cache.entries or cache.weight:
                return f"{node.name} still caches {list(cache.entries)}, of weight {cache.weight}"
            if any(member.used_slots or member.assigned_bytes for member in members):
                return f"{node.name} still counts used_slots or assigned_bytes for a member"
            if node.store.has_observed_rollback and not self._has_logged_rollback:
                return "no coordinator has logged the rollback"
        return None

    def _names_deleted_successor(self, violation):
        """A rollback can restore the first runs of a chain while a client deletes the others."""
        match = re.search(r"continued as run (\w+), which does not exist", violation.detail)
        drops = (key for commit in self.cluster.store.journal for key, _ in commit.drops)
        return match is not None and any(key.endswith(match[1]) for key in drops)

    async def _check_final_state(self):
        faults = self.faults
        for task in self.loop.tasks:
            node = task.get_context().get(current_process)
            may_fail = faults.has_rolled_back and node and node.role_name == "client"
            if task._log_traceback and not may_fail:  # its exception was never retrieved
                self._handle_loop_error({"message": "a task failed", "exception": task.exception()})
        operations = operation_log.current.read()
        snapshot = await take_snapshot(self.cluster.store, operations, faults.max_clock_skew_ms)
        invariants = INVARIANTS_AFTER_ROLLBACK if faults.has_rolled_back else Invariant
        self.result.violations += [
            violation
            for violation in check_invariants(snapshot, invariants)
            if not (faults.has_rolled_back and self._names_deleted_successor(violation))
        ]
        self.result.counts["runs"] = len(snapshot.encoded_histories)
        self.result.counts["events"] = snapshot.count_events()


@contextlib.contextmanager
def _disable_garbage_collection():
    """The timing of a collection depends on earlier seeds, so it would break determinism."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _record_reassignments():
    expire_members = MemberRegistry.expire_members

    def expire_and_record(*args, **kwargs):
        lost_tasks = expire_members(*args, **kwargs)
        for task_token in (lost.task_token for lost in lost_tasks):
            operation_type = operation_log.OperationType.ATTEMPT_REASSIGNED
            ids = task_token.workflow_id, encode_token(task_token)
            operation_log.record_operation(operation_type, *ids)
        return lost_tasks

    return mock.patch.object(MemberRegistry, "expire_members", expire_and_record)


@contextlib.contextmanager
def _redirect_logs(on_record):
    logger, handler = logging.getLogger("perdure"), logging.Handler(logging.WARNING)
    handler.emit = on_record
    with mock.patch.multiple(logger, handlers=[handler], propagate=False):
        yield
