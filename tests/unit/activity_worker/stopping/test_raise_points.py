"""An interrupted thread runs its cleanup code, and nothing else."""

import contextlib
import functools
import threading

import pytest

from perdure import activity
from perdure.shared.protocol.messages import (
    AttemptProgress,
)
from tests.support.polling import wait_until
from tests.unit.activity_worker.harness import open_worker
from tests.unit.activity_worker.stopping.support import NEVER_S, cancel_when


def enter_with(lock, steps):
    with lock:
        steps.append("charged")


def acquire_then_try(lock, steps):
    lock.acquire()
    try:
        steps.append("charged")
    finally:
        lock.release()


def enter_condition(lock, steps):
    with threading.Condition(lock):
        steps[:] = ["charged"]


def return_through_finally(lock, steps):
    def acquire():
        return lock.acquire()

    try:
        return acquire()
    finally:
        lock.release()


def fail_after_the_wait(lock, steps):
    try:
        while True:
            lock.acquire() / 0
    except ZeroDivisionError:
        steps.append("charged")
    finally:
        lock.release()


def fail_with_no_normal_exit(lock, steps):
    try:
        while True:
            lock.acquire() / 0
    finally:
        lock.release()


def block_in_finally(lock, steps):
    def acquire_and_release():
        lock.acquire()
        lock.release()

    try:
        steps.clear()
    finally:
        acquire_and_release()


def block_in_with_expression(lock, steps):
    def send_request():
        enter_with(lock, [])
        steps.append("charged")
        return contextlib.nullcontext()

    with send_request():
        pass


def return_a_call_after_try(lock, steps):
    charge = functools.partial(steps.append, "charged")
    try:  # noqa: SIM105
        enter_with(lock, [])
    except BaseException:
        pass
    return charge()


@pytest.mark.parametrize(
    "function",
    [
        *(enter_with, acquire_then_try, enter_condition, return_through_finally),
        *(fail_after_the_wait, fail_with_no_normal_exit),
        *(block_in_finally, block_in_with_expression, return_a_call_after_try),
    ],
)
async def test_a_thread_that_is_interrupted_while_it_waits_for_a_lock_releases_it(
    set_timeouts, function
):
    set_timeouts(blocked_s=0.02)
    lock, steps, exited = threading.Lock(), [], threading.Event()

    @activity.define
    def wait_for_lock() -> None:
        try:
            function(lock, steps)
            steps.append("continued")
        finally:
            exited.set()

    async with open_worker(wait_for_lock) as coordinator:
        with lock:
            await cancel_when(
                coordinator, "wait_for_lock", lambda: coordinator.list_messages(AttemptProgress)
            )
        await wait_until(exited.is_set)
    assert (steps, lock.locked()) == ([], False)


async def test_a_loop_without_calls_and_a_timer_are_interrupted(set_timeouts):
    set_timeouts(sleep_s=0.02)
    steps, timers = [], []

    @activity.define
    def spin() -> None:
        timers.append(threading.Timer(NEVER_S, steps.append, ["fired"]))
        timers[0].finished.is_set = lambda: False  # Setting the event now acts as the expiry.
        timers[0].start()
        while True:
            pass

    async with open_worker(spin) as coordinator:
        await cancel_when(coordinator, "spin", lambda: timers and timers[0].is_alive())
    timers[0].finished.set()
    await wait_until(lambda: not timers[0].is_alive())
    assert steps == []
