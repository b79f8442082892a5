"""The sidecar sends heartbeats for a live worker, and none for a stopped or dead one."""

import asyncio
import os
import signal
import sys

import psutil
import pytest

from perdure.shared.messaging.transports.rabbitmq import RabbitTransport
from perdure.shared.protocol.messages import AttemptProgress, SidecarHeartbeat
from tests.integration.worker.support import has_exited
from tests.support.managed_process import ManagedProcess
from tests.support.polling import wait_until
from tests.support.processes import CHECKOUT
from tests.unit.activity_worker.harness import FakeCoordinator


@pytest.fixture
async def coordinator(amqp_url, namespace):
    coordinator = FakeCoordinator(RabbitTransport(amqp_url, namespace))
    await coordinator.open()
    yield coordinator
    await coordinator.channel.close()


@pytest.fixture
async def worker(coordinator, processes, tmp_path):
    command = [sys.executable, "-m", "tests.integration.worker.blocking_worker"]
    with ManagedProcess(
        command, tmp_path / "worker.log", env=processes.env, cwd=CHECKOUT
    ) as process:
        await wait_until(lambda: "ready" in process.log and coordinator.worker_address)
        yield process


async def wait_for_heartbeats_to_stop(coordinator):
    """Waits until no sidecar heartbeat arrives for ten consecutive heartbeat intervals."""

    async def has_no_heartbeats():
        coordinator.received.clear()
        await asyncio.sleep(0.5)
        return not coordinator.list_messages(SidecarHeartbeat)

    await wait_until(has_no_heartbeats, "the sidecar's heartbeats to stop", timeout_s=30)


async def test_the_sidecar_heartbeats_while_the_gil_is_held_but_not_for_a_stopped_or_dead_worker(
    coordinator, worker
):
    [sidecar] = psutil.Process(worker.pid).children()
    # An event loop that is responsive may still be unable to reach the broker.
    await coordinator.wait_for_message(SidecarHeartbeat)
    task_token = coordinator.dispatch("hold_the_gil", timeout_ms=1)
    await coordinator.wait_for_message(AttemptProgress, task_token)
    coordinator.received.clear()
    await wait_until(lambda: len(coordinator.list_messages(SidecarHeartbeat)) >= 5)
    assert coordinator.list_messages(SidecarHeartbeat)[-1].member == coordinator.worker_address
    worker.pause()
    await wait_for_heartbeats_to_stop(coordinator)
    worker.resume()
    await coordinator.wait_for_message(SidecarHeartbeat)
    os.kill(worker.pid, signal.SIGKILL)
    await wait_until(lambda: has_exited(sidecar.pid))


async def test_activity_heartbeats_are_sent_while_the_loop_is_blocked(coordinator, worker):
    coordinator.dispatch("block_the_loop", heartbeat_timeout_ms=500)
    await wait_until(
        lambda: len({report.details for report in coordinator.list_messages(AttemptProgress)}) >= 5
    )
    assert {report.heartbeat for report in coordinator.list_messages(AttemptProgress)} == {
        False,
        True,
    }


async def test_a_sidecar_that_exits_is_restarted(coordinator, worker):
    parent = psutil.Process(worker.pid)
    [original] = parent.children()
    original.kill()
    await wait_until(lambda: [child for child in parent.children() if child.pid != original.pid])
    coordinator.received.clear()
    await coordinator.wait_for_message(SidecarHeartbeat)
