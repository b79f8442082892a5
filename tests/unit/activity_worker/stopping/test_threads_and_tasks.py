"""A cancelled attempt is reported only when nothing that it started can run its code."""

import asyncio
import contextlib
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from perdure import activity
from perdure.shared.protocol.messages import (
    AttemptResult,
    CancelAttempt,
    ResultAck,
)
from tests.support.polling import wait_until
from tests.unit.activity_worker.harness import open_worker
from tests.unit.activity_worker.stopping.support import NEVER_S, Spinner, cancel_when


class PoolSubclass(ThreadPoolExecutor):
    pass


def start_thread(function, **options):
    thread = threading.Thread(target=function, **options)
    thread.start()
    return thread


def run_in_own_pool(function):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(function).result()


SYNC_STARTERS = {
    "directly": lambda spinner: spinner.spin(),
    "thread": lambda spinner: start_thread(spinner.spin).join(),
    "nested thread": lambda spinner: start_thread(lambda: start_thread(spinner.spin).join()).join(),
    "own pool": lambda spinner: run_in_own_pool(spinner.spin),
}
ASYNC_STARTERS = {
    "to_thread": lambda spinner: asyncio.to_thread(spinner.spin),
    "shielded to_thread": lambda spinner: asyncio.shield(asyncio.to_thread(spinner.spin)),
    "task": lambda spinner: asyncio.wait([asyncio.create_task(spinner.spin_on_loop())]),
    "daemon": lambda spinner: start_thread(spinner.spin, daemon=True) and asyncio.Future(),
    "direct call": lambda spinner: activity.define(name="inner")(lambda: spinner.spin())(),
}


@pytest.mark.parametrize("mechanism", [*SYNC_STARTERS, *ASYNC_STARTERS])
async def test_code_that_ignores_the_cancellation_has_exited_before_the_report(mechanism):
    spinner = Spinner()

    @activity.define
    def in_thread() -> None:
        SYNC_STARTERS[mechanism](spinner)
        spinner.steps.append("continued")

    @activity.define
    async def on_loop() -> None:
        await ASYNC_STARTERS[mechanism](spinner)

    async with open_worker(in_thread, on_loop) as coordinator:
        name = "in_thread" if mechanism in SYNC_STARTERS else "on_loop"
        report = await cancel_when(coordinator, name, lambda: spinner.steps)
        assert (report.status, spinner.steps) == ("cancelled", ["started", "stopped"])


async def test_an_event_loop_in_the_attempts_thread_is_stopped():
    steps = []

    async def spin():
        while True:
            steps.append("step")
            await asyncio.sleep(0)

    async def spin_twice():
        await asyncio.gather(spin(), spin(), return_exceptions=True)

    @activity.define
    def run_own_loop() -> None:
        asyncio.run(spin_twice())

    async with open_worker(run_own_loop) as coordinator:
        assert (await cancel_when(coordinator, "run_own_loop", lambda: steps)).status == "cancelled"


@pytest.mark.parametrize("call_outcome", ["returns", "raises"])
@pytest.mark.parametrize("swallows", [False, True])
async def test_a_blocked_thread_is_not_awaited_and_then_runs_only_its_handlers(
    set_timeouts, call_outcome, swallows
):
    set_timeouts(blocked_s=0.02)
    steps, lock, (connection, peer) = [], threading.Lock(), socket.socketpair()

    @activity.define
    def call_hung_server() -> None:
        try:
            with lock, contextlib.suppress(BaseException if swallows else OSError):
                connection.send(b"request")
                connection.recv(1)
            steps.append("charged")
        finally:
            steps.append("cleaned up")

    @activity.define
    def get_answer() -> int:
        return 42

    with connection, peer:
        async with open_worker(call_hung_server, get_answer, concurrency=1) as coordinator:
            report = await cancel_when(coordinator, "call_hung_server", lock.locked)
            assert (report.status, steps) == ("cancelled", [])
            assert await coordinator.get_result("get_answer") == 42
            if call_outcome == "returns":
                peer.send(b"reply")
            else:
                peer.close()  # with unread data, which resets the connection
            await wait_until(lambda: steps)
            assert (steps, lock.locked()) == (["cleaned up"], False)
            assert [await coordinator.get_result("get_answer") for _ in range(4)] == [42] * 4
            assert coordinator.worker.running_count == 0


async def test_hung_jobs_do_not_exhaust_the_default_executor(set_timeouts):
    set_timeouts(blocked_s=0.02)
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1, "asyncio"))
    started, wake = threading.Semaphore(0), threading.Event()

    @activity.define
    async def hang_in_thread() -> None:
        await asyncio.to_thread(lambda: started.release() or wake.wait())

    async with open_worker(hang_in_thread) as coordinator:
        try:
            for _ in range(3):
                await cancel_when(coordinator, "hang_in_thread", lambda: started.acquire(False))
        finally:
            wake.set()
    assert len(coordinator.list_messages(AttemptResult)) >= 3


async def test_only_a_call_that_may_be_a_request_gets_the_longer_wait(set_timeouts):
    set_timeouts(sleep_s=0.02)
    started, wake, (connection, peer) = [], threading.Event(), socket.socketpair()

    @activity.define
    def block(name: str) -> None:
        started.append(name)
        if name == "sleep":
            time.sleep(NEVER_S)
        elif name == "event":
            wake.wait()
        else:
            connection.recv(1)

    with connection, peer:
        async with open_worker(block) as coordinator:
            tokens = [coordinator.dispatch("block", name) for name in ("recv", "sleep", "event")]
            await wait_until(lambda: len(started) == 3)
            for task_token in tokens:
                coordinator.send(CancelAttempt(task_token))
            for task_token in tokens[1:]:
                await coordinator.wait_for_message(AttemptResult, task_token)
            await coordinator.wait_for_heartbeats(2)
            assert not coordinator.list_messages(AttemptResult, tokens[0])
            peer.send(b"reply")
            wake.set()
            await coordinator.wait_for_message(AttemptResult, tokens[0])


async def test_a_loop_that_catches_everything_makes_no_further_call(set_timeouts):
    set_timeouts(blocked_s=0.02)
    calls = []

    @activity.define
    def retry_forever() -> None:
        while True:
            try:
                calls.append(1)
                time.sleep(0.001)
            except BaseException:
                continue

    async with open_worker(retry_forever) as coordinator:
        await cancel_when(coordinator, "retry_forever", lambda: calls)
        call_count = len(calls)
        await coordinator.wait_for_heartbeats(2)
        assert len(calls) == call_count


@pytest.mark.parametrize("name", ["in_thread", "on_loop"])
async def test_cleanup_can_use_threads_and_subprocesses_until_the_cleanup_timeout(
    set_timeouts, name
):
    steps, spinner = [], Spinner()

    def clean_up():
        steps.append(subprocess.run(["sleep", "0.1"], check=False).returncode)
        spinner.spin()

    @activity.define
    def in_thread() -> None:
        try:
            steps.append("started")
            while True:
                time.sleep(0.005)
        finally:
            clean_up()

    @activity.define
    async def on_loop() -> None:
        try:
            steps.append("started")
            await asyncio.Event().wait()
        finally:
            await asyncio.to_thread(clean_up)

    async with open_worker(in_thread, on_loop) as coordinator:
        task_token = coordinator.dispatch(name)
        await wait_until(lambda: steps)
        coordinator.send(CancelAttempt(task_token))
        await wait_until(lambda: spinner.steps)
        await coordinator.wait_for_heartbeats(2)
        assert (steps, spinner.steps) == (["started", 0], ["started"])
        set_timeouts(cleanup_s=0)
        coordinator.send(CancelAttempt(task_token))
        await coordinator.wait_for_message(AttemptResult)
        assert spinner.steps == ["started", "stopped"]


@pytest.mark.parametrize("pool_class", [ThreadPoolExecutor, PoolSubclass])
async def test_a_shared_pools_thread_belongs_only_to_the_attempt_whose_job_it_runs(pool_class):
    steps, finish = [], threading.Event()

    def run_long_job():
        steps.append("long job")
        while not finish.is_set():
            time.sleep(0.005)
        return activity.info().activity_id

    @activity.define
    async def start_the_thread() -> None:
        await asyncio.wrap_future(pool.submit(steps.append, "short job"))
        await wait_until(lambda: "long job" in steps)
        pool.submit(steps.append, "queued job")
        steps.append("submitted")
        await asyncio.Event().wait()

    @activity.define
    def reuse_the_thread() -> str:
        return pool.submit(run_long_job).result()

    with pool_class(1) as pool:
        async with open_worker(start_the_thread, reuse_the_thread) as coordinator:
            first_token = coordinator.dispatch("start_the_thread")
            await wait_until(lambda: steps)
            second_token = coordinator.dispatch("reuse_the_thread")
            await wait_until(lambda: "submitted" in steps)
            coordinator.send(CancelAttempt(first_token))
            await coordinator.wait_for_message(AttemptResult, first_token)
            finish.set()
            assert (await coordinator.wait_for_message(AttemptResult, second_token)).result == '"2"'
    assert "queued job" not in steps


async def test_a_librarys_daemon_thread_and_task_outlive_the_attempt_that_started_them():
    source = """
import asyncio, threading

def connect(is_closed):
    async def read_forever():
        await asyncio.Event().wait()

    def poll():
        while not is_closed.wait(0.005):
            pass

    (thread := threading.Thread(target=poll, daemon=True)).start()
    return thread, asyncio.create_task(read_forever())
"""
    library, started, is_closed = {"__name__": "driver"}, [], threading.Event()
    exec(compile(source, "/site-packages/driver.py", "exec"), library)

    @activity.define
    async def connect() -> None:
        started.extend(library["connect"](is_closed))
        await asyncio.Event().wait()

    async with open_worker(connect) as coordinator:
        await cancel_when(coordinator, "connect", lambda: started)
    thread, task = started
    assert thread.is_alive() and not task.done()
    is_closed.set()
    task.cancel()


@pytest.mark.parametrize("fails", [False, True])
async def test_only_a_failure_stops_jobs_and_gather_branches_and_neither_stops_a_thread(fails):
    job, branch, finish = Spinner(), Spinner(), threading.Event()
    leftovers = []

    async def wait_and_fail():
        await wait_until(lambda: job.steps)
        raise ConnectionError

    def run_job():
        job.steps.append("started")
        try:
            while not finish.is_set():
                time.sleep(0.005)
        finally:
            job.steps.append("stopped")

    @activity.define
    async def leave_work_running() -> None:
        leftovers.append(start_thread(finish.wait))
        try:
            await asyncio.gather(asyncio.to_thread(run_job), branch.spin_on_loop(), wait_and_fail())
        except ConnectionError:
            if fails:
                raise

    async with open_worker(leave_work_running) as coordinator:
        report = await coordinator.run_activity("leave_work_running")
        assert report.status == ("failed" if fails else "completed")
        assert job.steps == branch.steps == ["started", "stopped"][: 1 + fails]
        assert leftovers[0].is_alive()
        finish.set()


@pytest.mark.parametrize("name", ["in_thread", "on_loop"])
async def test_a_partial_result_at_shutdown_is_discarded(name):
    started = []

    @activity.define
    def in_thread() -> str:
        started.append(name)
        while not activity.cancelled():
            time.sleep(0.005)
        return "partial"

    @activity.define
    async def on_loop() -> str:
        started.append(name)
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        return "partial"

    async with open_worker(in_thread, on_loop) as coordinator:
        task_token = coordinator.dispatch(name)
        await wait_until(lambda: started)
        drain_task = asyncio.create_task(coordinator.worker.drain(0))
        assert (await coordinator.wait_for_message(AttemptResult)).status == "cancelled"
        coordinator.send(ResultAck([task_token.nonce]))
        await drain_task


@pytest.mark.parametrize("method", ["call_later", "call_at"])
@pytest.mark.parametrize("is_cancelled", [True, False])
async def test_a_timer_is_skipped_only_if_its_attempt_was_stopped(method, is_cancelled):
    loop, steps, delay_s = asyncio.get_running_loop(), [], 0.3

    @activity.define
    async def start_timer() -> None:
        when = delay_s + (loop.time() if method == "call_at" else 0)
        getattr(loop, method)(when, steps.append, "fired")
        steps.append("started")
        if is_cancelled:
            await asyncio.Future()

    async with open_worker(start_timer) as coordinator:
        if is_cancelled:
            await cancel_when(coordinator, "start_timer", lambda: steps)
        else:
            await coordinator.wait_for_message(AttemptResult, coordinator.dispatch("start_timer"))
        steps_at_report = steps.copy()
        await asyncio.sleep(delay_s + 0.01)  # timers fire in order, so this one is the last
        assert steps == (steps_at_report if is_cancelled else ["started", "fired"])
