"""An app with resources, context variables and an interceptor, which a subprocess can import."""

import os
import threading
from collections.abc import AsyncIterator, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import perdure
from perdure import Retry, activity, workflow

LOG_VARIABLE = "RESOURCE_LOG"

tenant_id = perdure.propagate_context(ContextVar[str]("tenant_id", default="none"))
request_id = perdure.propagate_context(ContextVar[int]("request_id", default=0), hint=int)
interceptor_pid = ContextVar("interceptor_pid", default=0)


def record_line(text: str) -> None:
    if path := os.environ.get(LOG_VARIABLE):
        with Path(path).open("a") as file:
            file.write(f"{os.getpid()} {text}\n")


@activity.resource
def open_config() -> Iterator[str]:
    record_line("open config")
    yield "url"
    record_line("close config")


@activity.resource
async def open_database() -> AsyncIterator[str]:
    record_line("open database")
    yield f"database at {activity.get_resource(open_config)}"
    record_line("close database")


async def open_fake_database() -> AsyncIterator[str]:
    yield "fake"


class Observer(perdure.Interceptor):
    async def intercept_activity(self, call, proceed):
        with interceptor_pid.set(os.getpid()):
            try:
                return await proceed(call)
            except KeyError as error:
                raise perdure.Failure(f"translated {error}") from None


observer = Observer()


def inspect_attempt(subject: str) -> Any:
    match subject:
        case "database":
            return activity.get_resource(open_database)
        case "context":
            return [tenant_id.get(), request_id.get()]
        case "interceptor":
            return interceptor_pid.get() == os.getpid()
        case "pid":
            return os.getpid()
        case "main thread":
            return threading.current_thread() is threading.main_thread()
        case "crash":
            raise ZeroDivisionError("crash")
    raise KeyError(subject)


@activity.define(retry=Retry(attempts=2, initial=0.001))
async def inspect_in_task(subject: str) -> Any:
    if subject != "client":
        return inspect_attempt(subject)
    handle = await activity.get_client().start(get_context)
    event_types = [change.event.type async for change in handle.watch()]
    return [await handle.result(), event_types[-1]]


@activity.define(retry=Retry(attempts=2, initial=0.001))
def inspect_in_thread(subject: str) -> Any:
    if subject != "client":
        return inspect_attempt(subject)
    with activity.get_sync_client() as client:
        handle = client.start(get_context)
        return [handle.result(), handle.history()[-1].type]


options = {"process": True, "retry": Retry(attempts=2, initial=0.001)}
inspect_in_async_process = activity.define(name="async", **options)(inspect_in_task.function)
inspect_in_process = activity.define(name="sync", **options)(inspect_in_thread.function)
ACTIVITIES = {
    "task": inspect_in_task,
    "thread": inspect_in_thread,
    "process": inspect_in_process,
    "async process": inspect_in_async_process,
}


@workflow.define
async def inspect_all(subject: str) -> list[Any]:
    return [await definition(subject) for definition in ACTIVITIES.values()]


@workflow.define
async def inspect_one(location: str, subject: str) -> Any:
    return await ACTIVITIES[location](subject)


@workflow.define
async def get_context() -> Any:
    return inspect_attempt("context")


@workflow.define
class Account:
    def __init__(self) -> None:
        self.seen = {"init": inspect_attempt("context")}

    async def run(self, generation: int = 0) -> Any:
        await workflow.wait_until(lambda: "signal" in self.seen)
        self.seen["activity"] = await inspect_in_task("context")
        self.seen["child"] = await workflow.run_child(get_context)
        return self.seen

    @workflow.signal
    async def finish(self) -> None:
        self.seen["signal"] = await inspect_in_task("context")

    @workflow.signal
    def continue_run(self) -> None:
        workflow.continue_as_new(1)

    @workflow.query
    def read(self) -> Any:
        return inspect_attempt("context")

    @workflow.update
    async def write(self) -> Any:
        self.seen["update"] = await inspect_in_task("context")
        return self.seen["update"]

    @write.validator
    def check_write(self) -> None:
        if request_id.get() < 0:
            raise ValueError("negative request id")


class ReversingCodec:
    def encode(self, data: bytes) -> bytes:
        return data[::-1]

    decode = encode
