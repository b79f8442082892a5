"""Reusable subprocesses for activities that a timeout or a cancellation must be able to kill.

A worker thread serves all but the shortest attempts, so that their heartbeats are sent while the
event loop is blocked.
"""

import asyncio
import fcntl
import logging
import math
import os
import select
import signal
import socket
import subprocess
import sys
import termios
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context, copy_context
from functools import partial
from multiprocessing.connection import Pipe
from typing import Any

import msgspec
from msgspec.structs import replace

from perdure.activity_worker.execution import subprocess_main as protocol
from perdure.activity_worker.execution.attempt import Attempt
from perdure.activity_worker.execution.context_propagation import attempt_var
from perdure.activity_worker.execution.invocation import AttemptOutcome, convert_exception
from perdure.activity_worker.execution.process_trees import kill_tree
from perdure.shared.context_propagation import restore_context
from perdure.shared.definitions.app import App
from perdure.shared.errors import PayloadError
from perdure.shared.interception import subprocess_interceptors
from perdure.shared.protocol.messages import ActivityTask
from perdure.shared.tracebacks import build_traceback

IDLE_TIMEOUT_S = 60.0
IMPORT_TIMEOUT_S = 120.0
CLOSE_TIMEOUT_S = 5.0  # for an idle subprocess to close its resources
POLL_INTERVAL_S = 0.5
# The event loop transfers only messages that are written at once and fit in a socket's buffer.
NON_BLOCKING_SIZES = range(5, 4_096)  # `Connection` writes a long message's 4-byte length first
# Less than the worker's slots: an interpreter per slot would exhaust most machines' memory.
DEFAULT_CONCURRENCY = (os.process_cpu_count() or 1) + 4

# Leads the subprocess's process group, and kills the group when its stdin closes, which happens
# however the worker exits. A thread in the subprocess could not do that while C code holds the GIL.
GROUP_LEADER_COMMAND = ["/bin/sh", "-c", "trap '' HUP INT TERM; read _; kill -KILL 0"]

_decode_message = msgspec.msgpack.Decoder[protocol.Message](protocol.Message).decode


class ProcessDied(Exception):
    pass


def reject_worker_in_subprocess() -> None:
    if protocol.CONNECTION_OPTION in sys._xoptions:
        raise RuntimeError(
            "a worker was started while a process=True activity's module was being imported; "
            "put the script's own code under `if __name__ == '__main__':`"
        )


class SubprocessConfig:
    """The part of an app that a new process can import, and so runs itself."""

    def __init__(self, app: App, max_payload_bytes: int, clients: Any) -> None:
        uses_processes = any(definition.process for definition in app.activities.values())
        self.clients = clients
        self.worker_interceptors = []  # They run in the worker, around the subprocess.
        self.init_request = request = protocol.InitRequest(
            [os.fspath(entry) for entry in sys.path], app.sources, max_payload_bytes
        )
        request.settings = clients and clients.settings
        self.has_local_mock = False
        for interceptor in app.interceptors if uses_processes else ():
            if reference := app.find_global(interceptor):
                request.interceptors.append(reference)
            else:
                self.worker_interceptors.append(interceptor)
        for resource, function in app.list_resources().items() if uses_processes else ():
            is_mocked = resource in app.resource_mocks
            mock = app.find_global(function) if is_mocked else None
            self.has_local_mock |= is_mocked and mock is None
            if reference := app.find_global(resource):
                request.resources.append((reference, mock))


class Subprocess:
    def __init__(self) -> None:
        self.idle_since_s = 0.0
        self.is_initialized = False
        self.is_killed = False
        self.bridge: object = None  # keeps its task, which the event loop references weakly
        self._connection, peer = Pipe()
        self.descriptor = self._connection.fileno()
        self._next_message: protocol.Message | None = None
        self._poller = select.poll()  # `Connection.poll` creates a selector for every call.
        self._poller.register(self._connection, select.POLLIN)
        self.client_socket, client_peer = socket.socketpair()
        self.client_descriptor = client_peer.fileno()
        with peer, client_peer:
            self._group_leader = subprocess.Popen(
                GROUP_LEADER_COMMAND, stdin=subprocess.PIPE, process_group=0
            )
            option = f"-X{protocol.CONNECTION_OPTION}={peer.fileno()}"
            program = f"from {protocol.__name__} import main; main()"
            try:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", option, "-c", program],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[peer.fileno(), client_peer.fileno()],
                    process_group=self._group_leader.pid,
                )
            except BaseException:
                self._group_leader.communicate()
                self.client_socket.close()
                raise

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def send_request(
        self, request: protocol.Request, attempt: Attempt | None, timeout_s: float = math.inf
    ) -> AttemptOutcome:
        self.send_bytes(msgspec.msgpack.encode(request))
        return self.wait_for_outcome(attempt, timeout_s)

    def send_bytes(self, request: bytes) -> None:
        with suppress(OSError):  # `_receive` reports how the subprocess exited.
            self._connection.send_bytes(request)

    def poll_outcome(self) -> bool:
        """Returns whether `wait_for_outcome` would return at once. Call it once per request."""
        readable = fcntl.ioctl(self.descriptor, termios.FIONREAD, bytes(4))
        if int.from_bytes(readable, sys.byteorder) in NON_BLOCKING_SIZES:
            self._next_message = _decode_message(self._connection.recv_bytes())
        return type(self._next_message) is AttemptOutcome and not self.is_killed

    def wait_for_outcome(
        self, attempt: Attempt | None, timeout_s: float = math.inf
    ) -> AttemptOutcome:
        """Forwards heartbeats, stream items and log records until the subprocess replies."""
        while True:
            match self._receive(timeout_s):
                case AttemptOutcome() as outcome:
                    return outcome
                case protocol.HeartbeatMessage(details, progress) if attempt:
                    attempt.record_heartbeat(details, progress)
                case protocol.StreamMessage(name, payload, size_bytes) if attempt:
                    attempt.activity.on_stream_write(attempt, name, payload, size_bytes)
                case protocol.LogMessage(fields):
                    record = logging.makeLogRecord(fields)
                    if (logger := logging.getLogger(record.name)).isEnabledFor(record.levelno):
                        logger.handle(record)

    def _receive(self, timeout_s: float) -> protocol.Message:
        message, self._next_message = self._next_message, None
        if message is not None:
            return message
        with suppress(EOFError, OSError):
            # A process that the activity forked can keep the connection open after an exit.
            while not self._poller.poll(1_000 * POLL_INTERVAL_S):
                if not self.is_alive():
                    raise EOFError
                if (timeout_s := timeout_s - POLL_INTERVAL_S) < 0:
                    raise ProcessDied(f"importing the activity took over {IMPORT_TIMEOUT_S:g} s")
            return _decode_message(self._connection.recv_bytes())
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(POLL_INTERVAL_S)
        self.kill()
        status = self._process.wait()
        reason = f"exited with status {status}"
        if status < 0:
            reason = f"was killed by signal {-status} ({signal.strsignal(-status)})"
        raise ProcessDied(f"the activity's subprocess {reason}")

    def kill(self) -> None:
        self.is_killed = True
        if self._group_leader.returncode is None:  # Once it is reaped, its id can be reused.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._group_leader.pid, signal.SIGKILL)
            self._process.kill()  # It may have left the process group.

    def close_resources(self) -> None:
        with suppress(ProcessDied):
            self.send_request(protocol.CloseRequest(), None, CLOSE_TIMEOUT_S)
        self.close()

    def close(self) -> None:
        self.kill()
        self._group_leader.communicate()
        self._process.wait()
        self._connection.close()


class ProcessPool:
    def __init__(self, config: SubprocessConfig, on_start: Callable[[Attempt], None]) -> None:
        self._config = config
        self._closing_threads: list[threading.Thread] = []
        self._on_start = on_start
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._idle: list[Subprocess] = []
        self._busy: dict[Attempt, Subprocess] = {}
        self._is_closed = False

    def try_start(self, attempt: Attempt) -> Subprocess | None:
        """Starts the attempt in an idle subprocess if that cannot block. `run` then finishes it."""
        request = self._encode_request(attempt, attempt.task)
        if attempt.cancelled or len(request) not in NON_BLOCKING_SIZES:
            return None
        with self._lock:
            if not (self._idle and self._idle[-1].is_alive()):
                return None
            self._busy[attempt] = process = self._idle.pop()
        attempt.interrupt = partial(self.kill_process, attempt)
        self._on_start(attempt)
        process.send_bytes(request)
        return process

    def run(self, attempt: Attempt, task: ActivityTask) -> AttemptOutcome:
        """Blocks the calling thread until the attempt has ended in its subprocess."""
        attempt_var.set(attempt)
        started_process = self._busy.get(attempt)
        try:
            process = started_process or self._acquire()
        except Exception as error:
            return convert_exception(attempt, error)
        with self._lock:
            self._busy[attempt] = process
        try:
            # The import cannot be interrupted, or a shorter timeout would kill every attempt.
            if not process.is_initialized:
                init = replace(
                    self._config.init_request, client_descriptor=process.client_descriptor
                )
                outcome = process.send_request(init, attempt, IMPORT_TIMEOUT_S)
                if outcome.failure is not None:
                    raise ImportError(outcome.failure.message)
                process.is_initialized = True
            if started_process is None:
                attempt.interrupt = partial(self.kill_process, attempt)
                if attempt.cancelled or self._is_closed:
                    return AttemptOutcome("cancelled")
                self._loop.call_soon_threadsafe(self._on_start, attempt)
                process.send_bytes(self._encode_request(attempt, task))
            outcome = process.wait_for_outcome(attempt)
            if outcome.failure is not None and outcome.error_locations is not None:
                # An error tracker shows the class's name, and the class itself is not imported.
                remote_error = type(outcome.failure.type, (Exception,), {})(outcome.failure.message)
                remote_error.__traceback__ = build_traceback(outcome.error_locations)
                with suppress(PayloadError):  # for the log's filters
                    restore_context(task.activity.context)
                attempt.unlogged_error = remote_error, copy_context()
            return outcome
        except Exception as error:
            process.kill()
            if attempt.cancelled:
                return AttemptOutcome("cancelled")
            return convert_exception(attempt, error)
        finally:
            self._release(attempt)

    def close_idle_process(self) -> None:
        """Closes the oldest idle subprocess after `IDLE_TIMEOUT_S`, unless it is the only one."""
        with self._lock:
            idle = self._idle
            if len(idle) < 2 or self._loop.time() - idle[0].idle_since_s < IDLE_TIMEOUT_S:
                return
            process = idle.pop(0)
        self._begin_close(process)

    async def close_resources(self) -> None:
        """Lets each idle subprocess close its resources before it is killed."""
        with self._lock:
            idle, self._idle = self._idle, []
        for process in idle:
            self._begin_close(process)
        for thread in self._closing_threads:
            await asyncio.to_thread(thread.join)

    def _begin_close(self, process: Subprocess) -> None:
        thread = threading.Thread(target=process.close_resources, name="perdure-close", daemon=True)
        self._closing_threads = [thread, *filter(threading.Thread.is_alive, self._closing_threads)]
        thread.start()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            idle, self._idle = self._idle, []
            for process in [*idle, *self._busy.values()]:
                process.kill()
        for process in idle:
            process.close()

    def _encode_request(self, attempt: Attempt, task: ActivityTask) -> bytes:
        version, level = attempt.activity.definition.version, logging.getLogger().level
        request = protocol.ExecuteRequest(task, version, level, subprocess_interceptors)
        return msgspec.msgpack.encode(request)

    def _acquire(self) -> Subprocess:
        while True:
            with self._lock:
                process = self._idle.pop() if self._idle else None
            if process is None:
                return self._start_subprocess()
            if process.is_alive():
                return process
            process.close()

    def _start_subprocess(self) -> Subprocess:
        process = Subprocess()
        if (clients := self._config.clients) is None:
            process.client_socket.close()
        else:  # The task ends when the subprocess exits.
            serve = clients.serve_subprocess(process.client_socket)
            process.bridge = Context().run(asyncio.run_coroutine_threadsafe, serve, self._loop)
        return process

    def kill_process(self, attempt: Attempt) -> None:
        with self._lock:
            if (process := self._busy.get(attempt)) is not None:
                process.kill()

    def abort_attempt(self, attempt: Attempt) -> None:
        """Ends an attempt that `try_start` may have started, in place of `run`."""
        if attempt in self._busy:
            self.kill_process(attempt)
            self._release(attempt)

    def _release(self, attempt: Attempt) -> None:
        # With the lock held, a cancellation either has killed the process or cannot find it.
        with self._lock:
            process = self._busy.pop(attempt)
            if process.is_initialized and not (process.is_killed or self._is_closed):
                process.idle_since_s = self._loop.time()
                self._idle.append(process)
                return
        process.close()
        kill_tree({str(attempt.task.task_token.nonce)})  # Some may have left the process group.
