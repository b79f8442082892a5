"""Records, outside the engine, what activities did and which replies clients received."""

import os
import signal
from enum import StrEnum, auto
from pathlib import Path
from typing import Any

import msgspec

from perdure.shared.runtime import read_wall_clock_ms

PATH_VARIABLE = "CHECKERS_OPERATION_LOG"


class OperationType(StrEnum):
    """Each comment gives the operation's key and then its value, if it has them.

    A message is the argument of a signal or an update that is sent to `app.Mailbox`.
    """

    ATTEMPT_STARTED = auto()  # idempotency key; [activity name, argument, earliest valid time]
    ATTEMPT_FINISHED = auto()  # idempotency key; the attempt's start time
    # The resource that it uses; [its task token, and its run id, activity id and attempt number, or
    # None when it exits]. Entries and exits share a type, which keeps their order.
    ATTEMPT_BOUNDARY = auto()
    ATTEMPT_REASSIGNED = auto()  # the task token of an attempt whose worker was declared dead
    WORKER_IDENTIFIED = auto()  # no key; the pid of the worker that runs an attempt
    START_REQUESTED = auto()  # "start" or "fork"
    START_ACKNOWLEDGED = auto()  # run id
    MESSAGE_ACKNOWLEDGED = auto()  # message
    MESSAGE_REJECTED = auto()  # message
    MESSAGE_READ = auto()  # a message that a query returned
    VALUE_ACKNOWLEDGED = auto()  # the entry that it must add to the result of a `Ledger`
    EVENT_READ = auto()  # run id; [event id, event type, event time]
    STREAM_READ = auto()  # "live" or "later"; each value that it got, and each reset's count
    OUTCOME_RECEIVED = auto()  # run id; the workflow's final status
    DELETION_REQUESTED = auto()
    DELETION_ACKNOWLEDGED = auto()  # the id is not used again
    VIOLATION = auto()  # invariant; a description of what the workload observed


class Operation(msgspec.Struct, array_like=True):
    time_ms: int
    type: OperationType
    workflow_id: str
    key: str | None
    value: Any


def _kill_current_process():
    os.kill(os.getpid(), signal.SIGKILL)


class OperationLog:
    """An in-memory log. The poison activity calls `crash_worker`, which the simulator replaces."""

    def __init__(self, now_ms=read_wall_clock_ms, crash_worker=_kill_current_process):
        self.now_ms = now_ms
        self.crash_worker = crash_worker
        self._operations = []

    def append(self, operation):
        self._operations.append(operation)

    def read(self):
        return list(self._operations)


class FileOperationLog(OperationLog):
    """A log that processes share. Each operation is one write, so SIGKILL cannot truncate it."""

    def __init__(self, path):
        super().__init__()
        self._path = Path(path)
        self._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)

    def append(self, operation):
        os.write(self._descriptor, msgspec.json.encode(operation) + b"\n")

    def read(self):
        return msgspec.json.Decoder(Operation).decode_lines(self._path.read_bytes())


current = (
    FileOperationLog(os.environ[PATH_VARIABLE]) if PATH_VARIABLE in os.environ else OperationLog()
)


def record_operation(operation_type, workflow_id, key="", value=None):
    """Appends to the `current` log, and returns the operation's time."""
    time_ms = current.now_ms()
    current.append(Operation(time_ms, operation_type, workflow_id, key, value))
    return time_ms
