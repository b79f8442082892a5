"""The entry point of an activity subprocess, and the messages that it exchanges with the worker."""

import asyncio
import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context, copy_context
from functools import cache
from multiprocessing.connection import Connection
from traceback import walk_tb
from typing import Any

import msgspec
from msgspec import Struct

from perdure.activity_worker.execution.attempt import Attempt, RegisteredActivity, WorkerServices
from perdure.activity_worker.execution.interception import InterceptedExecutor
from perdure.activity_worker.execution.invocation import AttemptOutcome, call_async, call_sync
from perdure.activity_worker.execution.patches import install_thread_patches
from perdure.activity_worker.execution.process_trees import MARKER_VARIABLE
from perdure.activity_worker.resources import open_resources
from perdure.shared.config.settings import Settings
from perdure.shared.definitions.app import App
from perdure.shared.errors import AppError
from perdure.shared.interception import BaseInterceptor, Chain
from perdure.shared.module_loader import load_module
from perdure.shared.payloads.failures import encode_failure
from perdure.shared.payloads.payload_processor import PayloadProcessor
from perdure.shared.protocol.messages import ActivityTask
from perdure.shared.protocol.value_types import FailureInfo, Payload

CONNECTION_OPTION = "perdure_connection"  # the -X option that holds the pipe's file descriptor
MIN_HEARTBEAT_INTERVAL_S = 0.02


type GlobalReference = tuple[str, str]  # a module's path or name, and the name of a global in it


class InitRequest(Struct):
    sys_path: list[str]
    app_sources: list[str]
    max_payload_bytes: int
    resources: list[tuple[GlobalReference, GlobalReference | None]] = []  # each with its mock
    interceptors: list[GlobalReference] = []
    settings: Settings | None = None
    client_descriptor: int = -1  # of the socket over which the worker makes a client's calls


class ExecuteRequest(Struct, tag=True):
    task: ActivityTask
    version: str  # of the worker's definition; an SWF task may name another
    log_level: int
    interceptors: list[GlobalReference]  # outside those of the app


class CloseRequest(Struct, tag=True):
    pass


class ClientLink(Struct):
    """Stands for the subprocess's clients until an activity needs one."""

    descriptor: int
    settings: Settings
    interceptors: list[BaseInterceptor]


class HeartbeatMessage(Struct, tag=True):
    details: Payload | None
    progress: float | None


class StreamMessage(Struct, tag=True):
    name: str
    payload: Payload
    size_bytes: int


class LogMessage(Struct, tag=True):
    fields: dict[str, Any]


type Request = (
    InitRequest | ExecuteRequest | CloseRequest
)  # The reply to each is an `AttemptOutcome`.
type Message = HeartbeatMessage | StreamMessage | LogMessage | AttemptOutcome


class ForwardingLogHandler(logging.Handler):
    """Sends log records to the worker, whose handlers and levels then apply."""

    def __init__(self, send: Callable[[Message], None]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.format(record)  # Sets `message` and `exc_text`.
            fields = {**vars(record), "msg": record.message, "args": None, "exc_info": None}
            self._send(LogMessage({name: _to_scalar(value) for name, value in fields.items()}))
        except Exception:
            self.handleError(record)


def _to_scalar(value: object) -> object:
    if value is None or type(value) in (bool, int, float):
        return value
    return str(value).encode(errors="backslashreplace").decode()


@cache
def _load_global(reference: GlobalReference) -> Any:
    source, name = reference
    if (value := getattr(load_module(source), name, None)) is None:
        raise AppError(
            f"importing {source} does not define {name}, which an activity with process=True "
            "needs; define it at the top level of the module"
        )
    return value


class SubprocessServer:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._lock = threading.RLock()
        self._attempt: Attempt | None = None
        self._heartbeat_throttled = threading.Event()
        # All attempts share one event loop, so that clients cached between attempts still work.
        self._runner = asyncio.Runner()
        self._services = WorkerServices()
        self._interceptors: list[BaseInterceptor] = []

    def serve_requests(self) -> None:
        logging.getLogger().addHandler(ForwardingLogHandler(self._send))
        threading.Thread(target=self._flush_throttled_heartbeats, daemon=True).start()
        init = msgspec.msgpack.decode(self._connection.recv_bytes(), type=InitRequest)
        sys.path[:] = init.sys_path
        os.set_inheritable(init.client_descriptor, False)
        try:
            app = App(*init.app_sources)
            self._interceptors += map(_load_global, init.interceptors)
            self._runner.run(self._start_services(init))
        except BaseException as error:
            self._send(AttemptOutcome("failed", None, encode_failure(error)))
            return
        del sys._xoptions[CONNECTION_OPTION]  # From here on, an activity may start a worker.
        self._send(AttemptOutcome("completed"))
        decode = msgspec.msgpack.Decoder(ExecuteRequest | CloseRequest).decode
        while True:
            if isinstance(request := decode(self._connection.recv_bytes()), CloseRequest):
                outcome = self._runner.run(self._stop_services())
            else:
                outcome = self._run(request, app, init)
            for stream in (sys.stdout, sys.stderr):  # SIGKILL ends this process, without a flush.
                with suppress(OSError, ValueError):
                    stream.flush()
            with self._lock:
                self._flush_heartbeat()
                self._attempt = None
                self._send(outcome)

    async def _start_services(self, init: InitRequest) -> None:
        """One task opens and closes the resources, as a task group in one of them requires."""
        functions = {}
        for reference, mock in init.resources:
            resource = _load_global(reference)
            functions[resource] = resource.function if mock is None else _load_global(mock)
        is_open, self._is_stopping = asyncio.Future[None](), asyncio.Event()

        async def hold_resources() -> None:
            async with open_resources(functions) as self._services.resources:
                is_open.set_result(None)
                await self._is_stopping.wait()

        self._resources_task = asyncio.create_task(hold_resources())
        await next(asyncio.as_completed([is_open, self._resources_task]))
        self._intercepted = InterceptedExecutor()

    async def _stop_services(self) -> AttemptOutcome:
        self._is_stopping.set()
        await self._resources_task
        return AttemptOutcome("completed")

    def _run(self, request: ExecuteRequest, app: App, init: InitRequest) -> AttemptOutcome:
        if logging.root.level != request.log_level:  # Setting it clears every logger's cache.
            logging.root.setLevel(request.log_level)
        name = request.task.activity.name
        if (definition := app.activities.get((name, request.version))) is None:
            message = (
                f"activity {name} has process=True, so a new process must be able to import "
                "it; define it at the top level of a module"
            )
            return AttemptOutcome("failed", None, FailureInfo("AppError", message, retryable=False))
        interceptors = [*map(_load_global, request.interceptors), *self._interceptors]
        if self._services.clients is None and (settings := init.settings) is not None:
            self._services.clients = ClientLink(init.client_descriptor, settings, interceptors)
        activity = RegisteredActivity(
            definition,
            PayloadProcessor(init.max_payload_bytes),
            self._report_heartbeat,
            Chain(interceptors, "intercept_activity", own_only=True),
            self._services,
            self._write_item,
        )
        os.environ[MARKER_VARIABLE] = str(request.task.task_token.nonce)
        self._attempt = attempt = Attempt(request.task, activity)
        if activity.interceptors and not definition.is_async:
            outcome = self._intercepted.run_in_main_thread(attempt, self._runner)
        elif activity.interceptors:
            outcome = self._runner.run(self._intercepted.run_attempt(attempt), context=Context())
        elif definition.is_async:
            outcome = self._runner.run(call_async(attempt), context=Context())
        else:
            outcome = Context().run(
                call_sync, attempt, lambda coro: self._runner.run(coro, context=copy_context())
            )
        if attempt.unlogged_error is None:
            return outcome
        frames = walk_tb(attempt.unlogged_error[0].__traceback__)
        locations = [
            (frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in frames
        ]
        return msgspec.structs.replace(outcome, error_locations=locations)

    def _send(self, message: Message) -> None:
        with self._lock:
            self._connection.send_bytes(msgspec.msgpack.encode(message))

    def _write_item(self, attempt: Attempt, name: str, payload: str, size_bytes: int) -> None:
        with self._lock:
            if attempt is self._attempt:
                self._send(StreamMessage(name, payload, size_bytes))
            else:
                attempt.reject_late_write(name)

    def _report_heartbeat(self, attempt: Attempt) -> None:
        if time.monotonic() - attempt.heartbeat_sent_at_s > MIN_HEARTBEAT_INTERVAL_S:
            self._flush_heartbeat()
        else:
            self._heartbeat_throttled.set()

    def _flush_throttled_heartbeats(self) -> None:
        while self._heartbeat_throttled.wait():
            time.sleep(MIN_HEARTBEAT_INTERVAL_S)
            self._heartbeat_throttled.clear()
            self._flush_heartbeat()

    def _flush_heartbeat(self) -> None:
        with self._lock:
            attempt = self._attempt
            if attempt is not None and attempt.sent_heartbeat_count < attempt.heartbeat_count:
                attempt.sent_heartbeat_count = attempt.heartbeat_count
                attempt.heartbeat_sent_at_s = time.monotonic()
                self._send(HeartbeatMessage(attempt.details, attempt.progress))


def main() -> None:
    descriptor = int(sys._xoptions[CONNECTION_OPTION])
    os.set_inheritable(descriptor, False)
    install_thread_patches()
    with suppress(EOFError, ConnectionError):
        SubprocessServer(Connection(descriptor)).serve_requests()
