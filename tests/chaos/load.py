"""Runs the checkers' workloads continuously, and checks the invariants afterwards."""

import asyncio
import contextlib
from random import Random

import perdure
from tests.chaos import app
from tests.support.checkers import operation_log, workloads
from tests.support.checkers.invariants import Invariant, check_invariants, check_live
from tests.support.checkers.operation_log import OperationType
from tests.support.checkers.snapshot import take_snapshot
from tests.support.polling import wait_until

DRAIN_TIMEOUT_S = 120


class LoadGenerator:
    def __init__(self, client, id_prefix, random):
        self.started_count = self.finished_count = 0
        self.is_stopping = False
        self.running_ids = []
        self._client, self._id_prefix, self._random = client, id_prefix, random

    async def run_workloads(self, candidates):
        while not self.is_stopping:
            self.started_count += 1
            workload = self._random.choice(candidates)
            id = f"{self._id_prefix}-{workloads.get_workload_name(workload)}-{self.started_count}"
            self.running_ids.append(id)
            try:
                await workload(self._client, id, Random(self._random.random()))
            except Exception as error:
                workloads.record_violation(id, Invariant.CONTAINED, f"raised {error!r}")
            self.running_ids.remove(id)
            self.finished_count += 1


@contextlib.asynccontextmanager
async def generate_load(
    client, random, minimal_count, mixed_count, id_prefix="load", candidates=workloads.WORKLOADS
):
    """Keeps `minimal_count` minimal workloads and `mixed_count` of `candidates` running.

    On exit, waits for the running workloads to finish.
    """
    load = LoadGenerator(client, id_prefix, random)
    mixes = [[workloads.run_minimal_workload]] * minimal_count + [candidates] * mixed_count
    tasks = [asyncio.create_task(load.run_workloads(mix)) for mix in mixes]
    try:
        yield load
        load.is_stopping = True
        await asyncio.wait(tasks, timeout=DRAIN_TIMEOUT_S)
        for id in load.running_ids[:3]:
            with contextlib.suppress(Exception):
                print(id, (await client.handle(id).describe()).waiting_for)
        assert not load.running_ids, f"{load.running_ids[:20]} ran for over {DRAIN_TIMEOUT_S} s"
    finally:
        for task in tasks:
            task.cancel()


async def wait_until_start_accepted(client):
    async def try_probe():
        with contextlib.suppress(perdure.LimitExceeded):
            return await client.run(app.probe)

    await wait_until(try_probe, "a start to be accepted", 30)


async def assert_invariants(client):
    """Waits until the engine is idle, checks every invariant, and counts what was checked."""

    async def take_snapshot_if_idle():
        await workloads.finish_open_workflows(client)
        if (await client.list_page(status=["running", "stuck"], limit=1)).runs:
            return None
        snapshot = await take_snapshot(client.store, operation_log.current.read())
        return None if any(check_live(snapshot)) else snapshot

    try:
        snapshot = await wait_until(take_snapshot_if_idle, "the engine to be idle", DRAIN_TIMEOUT_S)
    except TimeoutError as error:
        print(f"{error}. The snapshot may be inconsistent.")
        snapshot = await take_snapshot(client.store, operation_log.current.read())
    snapshot.extra_apps = (app,)
    # In a thread, so that the client's connections keep sending heartbeats.
    # Only the simulator can record which attempts were reassigned, and so may overlap.
    invariants = [invariant for invariant in Invariant if invariant is not Invariant.NO_OVERLAP]
    violations = await asyncio.to_thread(check_invariants, snapshot, invariants)
    details = "\n".join(f"{invariant}: {detail}" for invariant, detail in violations[:20])
    assert not violations, f"{len(violations)} violations:\n{details}"
    return {
        "workflows": len(snapshot.runs),
        "events": snapshot.count_events(),
        "attempts": len(snapshot.operations[OperationType.ATTEMPT_STARTED]),
        "signals and updates": len(snapshot.operations[OperationType.MESSAGE_ACKNOWLEDGED]),
    }
