"""Activities with `process=True`."""

import json
import os
import signal

from perdure import activity
from perdure.activity_worker.execution import executor
from perdure.shared.payloads.failures import decode_failure
from perdure.shared.protocol.messages import AttemptProgress, AttemptResult, CancelAttempt
from tests.integration.worker import subprocess_activities
from tests.integration.worker.support import has_exited
from tests.support.polling import wait_until
from tests.unit.activity_worker.harness import open_worker


async def start_hanging_attempt(coordinator, name="hang"):
    task_token = coordinator.dispatch(name)
    [report] = await wait_until(
        lambda: [
            report
            for report in coordinator.list_messages(AttemptProgress, task_token)
            if report.details
        ]
    )
    return task_token, json.loads(report.details)


async def test_one_reused_process_returns_results_failures_and_logs(caplog):
    async with open_worker(subprocess_activities) as coordinator:
        pid = await coordinator.get_result("get_pid")
        assert pid != os.getpid()
        error = decode_failure((await coordinator.run_activity("raise_failure")).failure)
        assert (
            isinstance(error, subprocess_activities.CorruptFile) and error.message == "bad header"
        )
        assert await coordinator.get_result("get_pid") == pid
    assert has_exited(pid)
    assert ("shop", 30, f"in process {pid}") in caplog.record_tuples


async def test_a_cancellation_kills_only_the_process_and_its_descendants():
    async with open_worker(subprocess_activities) as coordinator:
        task_token, pids = await start_hanging_attempt(coordinator)
        other_result = await coordinator.run_activity("get_pid")
        coordinator.send(CancelAttempt(task_token))
        coordinator.send(CancelAttempt(other_result.task_token))
        assert (await coordinator.wait_for_message(AttemptResult, task_token)).status == "cancelled"
        assert has_exited(pids[0])
        await wait_until(lambda: has_exited(pids[1]))
        assert await coordinator.get_result("get_pid") == int(other_result.result)


async def test_a_process_exit_fails_one_attempt_and_leaks_no_slot():
    async with open_worker(subprocess_activities, concurrency=1) as coordinator:
        report = await coordinator.run_activity("exit_immediately")
        assert "exited with status 7" in report.failure.message and report.failure.retryable
        assert report.result == '"before exit"'
        idle_pid = await coordinator.get_result("get_pid")
        os.kill(idle_pid, signal.SIGKILL)
        await wait_until(lambda: has_exited(idle_pid))
        task_token, pids = await start_hanging_attempt(coordinator)
        os.kill(pids[0], signal.SIGKILL)
        assert (
            "signal 9"
            in (await coordinator.wait_for_message(AttemptResult, task_token)).failure.message
        )
        assert coordinator.worker.running_count == 0


async def test_an_activity_that_cannot_be_imported_fails_with_advice():
    @activity.define(process=True)
    def local() -> None: ...

    async with open_worker(local) as coordinator:
        failure = (await coordinator.run_activity("local")).failure
    assert "top level" in failure.message and not failure.retryable


async def test_a_cancellation_during_a_slow_import_runs_nothing_and_keeps_the_process(
    monkeypatch, caplog
):
    monkeypatch.setenv("IMPORT_SECONDS", "0.3")
    async with open_worker(subprocess_activities) as coordinator:
        task_token = coordinator.dispatch("get_pid", timeout_ms=1)
        [importing] = await wait_until(
            lambda: list(coordinator.worker._manager.executor.processes._busy.values())
        )
        coordinator.send(CancelAttempt(task_token))
        assert (await coordinator.wait_for_message(AttemptResult)).status == "cancelled"
        assert not coordinator.list_messages(AttemptProgress) and "in process" not in caplog.text
        assert await coordinator.get_result("get_pid") == importing._process.pid


async def test_an_import_that_fails_is_logged_and_retried(monkeypatch, caplog):
    monkeypatch.setenv("IMPORT_SECONDS", "soon")
    async with open_worker(subprocess_activities) as coordinator:
        assert (await coordinator.run_activity("get_pid")).failure.retryable
        assert "subprocess_activities.py does not import" in caplog.text
        monkeypatch.delenv("IMPORT_SECONDS")
        await coordinator.get_result("get_pid")


async def test_a_cancellation_kills_a_descendant_that_left_the_process_group():
    async with open_worker(subprocess_activities) as coordinator:
        task_token, [pid] = await start_hanging_attempt(coordinator, "hang_with_detached_process")
        coordinator.send(CancelAttempt(task_token))
        await coordinator.wait_for_message(AttemptResult, task_token)
        assert has_exited(pid)


async def test_only_a_slow_attempt_or_a_long_result_needs_a_thread(monkeypatch):
    async with open_worker(subprocess_activities) as coordinator:
        assert await coordinator.get_result("repeat_text", 1, 0) == "x"  # starts the subprocess
        threads, submitted = coordinator.worker._manager.executor._threads, []
        submit = threads.submit
        monkeypatch.setattr(threads, "submit", lambda a: submitted.append(a) or submit(a))
        monkeypatch.setattr(executor, "MAX_POLLING_S", 60)
        assert await coordinator.get_result("repeat_text", 2, 0) == "xx"
        assert not submitted
        assert await coordinator.get_result("repeat_text", 500_000, 0) == "x" * 500_000
        assert len(submitted) == 1
        coordinator.worker._manager.executor._stop_polling()
        monkeypatch.setattr(executor, "MAX_POLLING_S", 0)
        assert await coordinator.get_result("repeat_text", 3, 0.2) == "xxx"
        assert len(submitted) == 2
