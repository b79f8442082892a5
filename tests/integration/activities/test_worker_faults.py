"""Real worker processes that crash, block and drain."""

import asyncio
import os
import signal

import pytest

from perdure import Retry, WorkflowFailed, activity
from tests.integration.activities import recording_app
from tests.integration.activities.support import build_caller, fan_out, wait_for_activity
from tests.integration.worker.support import has_exited
from tests.support.polling import wait_until
from tests.support.servers import RabbitServer


class AttemptLog:
    def __init__(self, path, processes):
        self._path = path
        self._processes = processes
        path.touch()

    def start_worker(self, *arguments):
        return self._processes.start_worker(
            recording_app.__name__, *arguments, ATTEMPT_LOG=str(self._path)
        )

    def list_pids(self, label):
        rows = map(str.split, self._path.read_text().splitlines())
        return [int(pid) for name, pid in rows if name == label]


@pytest.fixture
def attempt_log(tmp_path, processes):
    return AttemptLog(tmp_path / "attempts.log", processes)


async def test_a_dead_workers_tasks_are_reassigned_and_a_blocked_workers_are_not(
    cluster, attempt_log
):
    """Both cases are in one test, so that they share one five-second member timeout."""
    worker_to_kill = attempt_log.start_worker()
    attempt_log.start_worker("--queue", "blocked")
    async with cluster(fan_out, slots=[]) as client:

        def start_activity(name, label, **options):
            return client.start(fan_out, name, [label], options)

        limit = {"key": "one", "concurrency": 1}
        blocked = await start_activity("hold_the_gil", "gil", queue="blocked", idempotent=False)
        resumed = await start_activity("hang_once", "resumed", limit=limit)
        unknown = await start_activity("hang_once", "once", idempotent=False)
        in_process = await start_activity("hang_once_in_process", "child")
        in_shell = await start_activity("hang_once_in_shell", "shell")
        await wait_until(
            lambda: all(map(attempt_log.list_pids, ["resumed", "once", "child", "shell"])),
            timeout_s=60,
        )
        await wait_for_activity(resumed, heartbeat="resumed")

        os.kill(worker_to_kill.pid, signal.SIGKILL)  # Only the worker, not its process group.
        attempt_log.start_worker()
        await wait_until(lambda: has_exited(attempt_log.list_pids("child")[0]))
        await wait_until(lambda: has_exited(attempt_log.list_pids("shell")[0]))
        assert await in_shell.result() == ["shell"]
        assert await resumed.result() == ["resumed"]
        assert await in_process.result() == ["child"]
        with pytest.raises(WorkflowFailed, match="outcome unknown"):
            await unknown.result()
        assert await blocked.result() == ["gil"]
    assert len(attempt_log.list_pids("once")) == len(attempt_log.list_pids("gil")) == 1


async def test_sigterm_lets_a_running_activity_finish(cluster, attempt_log, tmp_path):
    worker, flag_file = attempt_log.start_worker(), tmp_path / "go"
    async with cluster(fan_out, slots=[], coordinators=1) as client:
        handle = await client.start(
            fan_out, "wait_for_file", [str(flag_file)], {"idempotent": False}
        )
        await wait_until(lambda: attempt_log.list_pids("waiting"), timeout_s=60)
        worker.send_signal(signal.SIGTERM)

        async def is_draining():
            return any(member.state == "draining" for member in await client.workers())

        await wait_until(is_draining)
        flag_file.touch()
        assert await handle.result() == ["finished"]
        assert await asyncio.to_thread(worker.wait) == 0


async def test_deploys_consume_no_attempts_and_lose_no_progress(embedded_engine):
    deploy_count, start_steps = 5, []

    @activity.define(retry=Retry(attempts=1))
    async def resume_across_deploys() -> int:
        step = activity.info().last_heartbeat or 0
        start_steps.append(step)
        if step < deploy_count:
            try:
                await asyncio.Event().wait()
            finally:
                activity.heartbeat(step)
                activity.heartbeat(step + 1)
        return step

    app = [resume_across_deploys, build_caller(resume_across_deploys)]
    for deploy in range(deploy_count + 1):
        async with embedded_engine(app) as client:
            handle = await client.start(app[1], id="long", if_exists="attach")
            await wait_until(lambda deploy=deploy: len(start_steps) > deploy)
            if deploy == deploy_count:
                assert await handle.result() == deploy_count
    assert start_steps == list(range(deploy_count + 1))


async def test_an_activity_can_exceed_the_brokers_acknowledgement_timeout(services_engine, caplog):
    calls = []

    @activity.define
    async def long_running() -> str:
        calls.append(1)
        await asyncio.sleep(1.5)
        return "done"

    broker = RabbitServer({"consumer_timeout": 500})
    (broker.directory / "advanced.config").write_text("[{rabbit, [{channel_tick_interval, 100}]}].")
    with broker:
        async with services_engine(
            long_running, caller := build_caller(long_running), amqp_url=broker.url
        ) as client:
            assert await client.run(caller) == "done"
    assert calls == [1] and "reconnecting" not in caplog.text
