"""A worker that resumes after it was declared dead stops, and does not start, its old tasks."""

import asyncio

import pytest

from tests.simulation.run import simulate_script
from tests.support.checkers import app, operation_log
from tests.support.checkers.operation_log import OperationType

PAUSE_S = 10


def list_operations(operation_type):
    return [entry for entry in operation_log.current.read() if entry.type is operation_type]


async def pause_until_declared_dead(cluster, worker, loses_messages):
    """Returns when the worker resumes. A broker drops the connection of a paused client."""
    worker.pause()
    cluster.start_node("worker")
    if loses_messages:
        worker.transport.start_outage(PAUSE_S + 0.2, is_detected=True)
    await asyncio.sleep(PAUSE_S)
    worker.resume()


@pytest.mark.parametrize("loses_messages", [False, True])
def test_a_worker_stops_a_reassigned_attempt_within_a_second_of_resuming(loses_messages):
    async def run_script(cluster, client):
        [worker] = cluster.list_ready_nodes("worker")
        handle = await client.start(app.chain, 1, 30)
        await asyncio.sleep(2)
        await pause_until_declared_dead(cluster, worker, loses_messages)
        await asyncio.sleep(1)
        first, second, first_exit = list_operations(OperationType.ATTEMPT_BOUNDARY)
        assert (first.value[1][-1], second.value[1][-1]) == (1, 2)
        assert first_exit.value == [first.value[0], None]
        await handle.result()

    assert simulate_script(run_script).violations == []


@pytest.mark.parametrize("message_type", ["ActivityTask", "ClaimGranted"])
def test_a_worker_starts_no_task_that_it_received_while_paused(message_type):
    async def run_script(cluster, client):
        [worker] = cluster.list_ready_nodes("worker")
        if message_type == "ActivityTask":
            await asyncio.sleep(2)
            worker.pause()
            worker.role._cancel_task = lambda message: None  # The connection drops after the task.
            handle = await client.start(app.chain, 1, 0)
        else:
            handle = await client.start(app.payments, 1, 0)
            while not worker.role.running_count:  # It holds a slot while it awaits the grant.
                await asyncio.sleep(0.001)
        await pause_until_declared_dead(cluster, worker, loses_messages=False)
        await handle.result()
        await asyncio.sleep(2)
        expected_count = int(message_type == "ActivityTask")  # A lost claim is not retried.
        assert len(list_operations(OperationType.ATTEMPT_STARTED)) == expected_count

    assert simulate_script(run_script, store_latency_s=0.01).violations == []
