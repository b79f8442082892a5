import asyncio
import dataclasses
import datetime
import functools
import gc
import inspect
import io
import logging
import mimetypes
import os
import queue
import random
import secrets
import socket
import subprocess
import sys
import threading
import time
import uuid
import weakref
import zoneinfo
from pathlib import Path
from time import time as clock

import prometheus_client
import pydantic.dataclasses
import pytest
from pydantic import BaseModel, Field

from perdure import workflow
from perdure.decider.guard import watchdog
from tests.unit.decider.history_builder import expect_task_failure


class WithUuidDefault(BaseModel):
    id: uuid.UUID = Field(default_factory=uuid.uuid4)


class WithTimeDefault(BaseModel):
    at: datetime.datetime = Field(default_factory=datetime.datetime.now)


class Batch(BaseModel):
    entries: list[WithTimeDefault | None]


@dataclasses.dataclass
class WithClockDefault:
    at: float = dataclasses.field(default_factory=time.time)


@pydantic.dataclasses.dataclass
class ValidatedWithTimeDefault:
    at: datetime.datetime = Field(default_factory=datetime.datetime.now)


class Helper:
    @property
    def today(self):
        return datetime.date.today()


def build_workflow(action):
    @workflow.define
    async def guarded():
        if inspect.isawaitable(outcome := action()):
            await outcome

    return guarded


VIOLATIONS = {
    "time": (lambda: time.time(), "workflow.now()"),
    "imported name": (lambda: clock(), "workflow.now()"),
    "monotonic": (lambda: time.monotonic_ns(), "workflow.now()"),
    "localtime": (lambda: time.localtime(), "workflow.now()"),
    "datetime": (lambda: datetime.datetime.now(datetime.UTC), "workflow.now()"),
    "partial": (lambda: functools.partial(datetime.datetime.now, None)(), "workflow.now()"),
    "model clock": (lambda: WithTimeDefault(), "WithTimeDefault.at"),
    "validated model clock": (lambda: WithTimeDefault.model_validate({}), "WithTimeDefault.at"),
    "nested model clock": (lambda: Batch(entries=[{}]), "WithTimeDefault.at"),
    "strftime": (lambda: time.strftime("%Y"), "workflow.now()"),
    "dataclass clock": (lambda: WithClockDefault(), "workflow.now()"),
    "random": (lambda: random.random(), "workflow.random()"),
    "choice": (lambda: random.choice([1, 2]), "workflow.random()"),
    "mapped": (lambda: list(map(random.randrange, [5])), "workflow.random()"),
    "unseeded": (lambda: random.Random(), "workflow.random()"),
    "urandom": (lambda: os.urandom(4), "workflow.random()"),
    "secrets": (lambda: secrets.token_hex(), "workflow.random()"),
    "uuid4": (lambda: uuid.uuid4(), "workflow.uuid()"),
    "uuid7": (lambda: uuid.uuid7(), "workflow.uuid()"),
    "model uuid": (lambda: WithUuidDefault(), "workflow.uuid()"),
    "file": (lambda: Path(__file__).read_text(), "activity"),
    "file status": (lambda: os.stat(__file__), "activity"),
    "path exists": (lambda: Path(__file__).exists(), "activity"),
    "file size": (lambda: os.path.getsize(__file__), "activity"),
    "validated dataclass clock": (lambda: ValidatedWithTimeDefault(), "TimeDefault.at"),
    "directory": (lambda: os.listdir(), "activity"),
    "socket": (lambda: socket.socket(), "activity"),
    "process": (lambda: subprocess.run([sys.executable, "-V"], check=True), "activity"),
    "thread": (lambda: threading.Thread(target=int).start(), "thread"),
    "to_thread": (lambda: asyncio.to_thread(int), "activity"),
    "queue": (lambda: queue.Queue().get(), "thread"),
    "sleep": (lambda: time.sleep(5), "asyncio.sleep"),
}


@pytest.mark.parametrize(("action", "advice"), VIOLATIONS.values(), ids=VIOLATIONS)
def test_a_violation_reports_its_line_and_the_alternative(start_run, action, advice):
    failure = expect_task_failure(start_run(build_workflow(action)).decide)
    assert advice in failure.message
    assert f"(at {__file__}:" in failure.message
    if "to_thread" not in action.__code__.co_names:
        assert f":{action.__code__.co_firstlineno})" in failure.message
    assert "perdure/decider" not in failure.traceback


def test_reading_a_file_that_is_already_open_is_rejected(start_run):
    with Path(__file__).open() as file:
        failure = expect_task_failure(start_run(build_workflow(lambda: file.readline())).decide)
    assert "TextIOWrapper.readline() in a workflow reads the file system" in failure.message


def test_a_run_of_release_0_1_0_keeps_the_calls_that_it_allowed(start_run):
    async def make_formerly_allowed_calls():
        await asyncio.sleep(1)
        return Path(__file__).exists(), ValidatedWithTimeDefault()

    run = start_run(build_workflow(make_formerly_allowed_calls), build="")
    run.decide()
    run.deploy_code(run.workflow, "new").fire_timer(1)
    assert run.decide() == ["the workflow's return"]


def test_a_helper_stays_guarded_after_it_has_run_outside_a_workflow(start_run):
    run = start_run(build_workflow(lambda: Helper().today))
    assert all(Helper().today.year > 2000 for _ in range(100))
    assert "return datetime.date.today()" in expect_task_failure(run.decide).traceback


def test_a_librarys_own_data_and_metrics_are_allowed(start_run):
    def use_libraries():
        mimetypes.init()
        prometheus_client.Counter("orders", "", ["kind"], registry=None).labels("new").inc()
        Batch(entries=[{"at": workflow.now()}])
        return Path(pytest.__file__).read_text(), time.strftime("%Y", time.gmtime(0))

    assert start_run(build_workflow(use_libraries)).decide() == ["the workflow's return"]


def test_code_run_by_the_garbage_collector_is_exempt(start_run):
    times = []

    def record_time(*_):
        times.append(time.perf_counter())

    def collect_garbage():
        garbage = WithClockDefault(0)
        garbage.at = garbage
        weakref.finalize(garbage, lambda: times.append(-time.time()))
        del garbage
        gc.collect()

    gc.callbacks.append(record_time)
    try:
        assert start_run(build_workflow(collect_garbage)).decide() == ["the workflow's return"]
    finally:
        gc.callbacks.remove(record_time)
    assert min(times) < 0 < max(times)


def test_suppressing_the_guards_exception_still_fails_the_decision_task(start_run):
    def suppress_guard_error():
        try:
            return time.time()
        except BaseException:
            return 0

    assert (
        "time.time()"
        in expect_task_failure(start_run(build_workflow(suppress_guard_error)).decide).message
    )


def test_deterministic_calls_are_allowed(start_run, caplog):
    def make_allowed_calls():
        import colorsys

        logging.getLogger("app").warning("logged", stack_info=True)
        return [
            colorsys.rgb_to_hsv(0, 0, 0),
            zoneinfo.ZoneInfo.no_cache("Europe/Lisbon"),
            datetime.datetime.strptime("2030", "%Y").time(),
            time.gmtime(0),
            random.Random(1).random(),
            workflow.random().choice([1, 2]),
            uuid.uuid5(workflow.uuid(), "name"),
            WithTimeDefault(at=workflow.now()),
            WithUuidDefault(id=workflow.uuid()),
            ValidatedWithTimeDefault(workflow.now()),
            ValidatedWithTimeDefault(at=workflow.now()),
            io.TextIOWrapper(io.BytesIO(b"text")).read(),
            Path(pytest.__file__).exists(),
        ]

    assert start_run(build_workflow(make_allowed_calls)).decide() == ["the workflow's return"]
    assert [(r.message, r.workflow_id) for r in caplog.records] == [("logged", "w")]


def loop_forever():
    while True:
        pass


def loop_and_suppress_errors():
    while True:
        try:
            loop_forever()
        except BaseException:
            continue


async def loop_with_zero_sleep():
    while True:
        await asyncio.sleep(0)


def block_on_lock():
    lock = threading.Lock()
    with lock, lock:
        pass


@pytest.fixture
def short_timeouts(monkeypatch):
    for name in ("CPU_TIMEOUT_S", "BLOCKED_TIMEOUT_S"):
        monkeypatch.setattr(watchdog, name, 0.15)


@pytest.mark.parametrize(
    "action", [loop_forever, loop_and_suppress_errors, loop_with_zero_sleep, block_on_lock]
)
def test_code_that_busy_loops_or_blocks_is_stopped(start_run, short_timeouts, action):
    failure = expect_task_failure(start_run(build_workflow(action)).decide)
    assert failure.type == "Stalled"
    assert __file__ in failure.message


async def test_a_busy_loop_is_stopped_outside_the_main_thread(start_run, short_timeouts):
    failure = await asyncio.to_thread(
        expect_task_failure, start_run(build_workflow(loop_and_suppress_errors)).decide
    )
    assert "in loop_and_suppress_errors" in failure.traceback
