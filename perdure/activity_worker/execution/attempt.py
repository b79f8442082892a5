"""The state of one attempt of an activity task."""

import asyncio
import threading
from collections.abc import Callable
from contextvars import Context
from enum import IntEnum
from typing import Any

from msgspec import Struct

from perdure.shared.definitions import ActivityDefinition
from perdure.shared.definitions.resources import Resource
from perdure.shared.interception import Chain
from perdure.shared.payloads.payload_processor import PayloadProcessor
from perdure.shared.protocol.builds import Gap
from perdure.shared.protocol.messages import ActivityTask
from perdure.shared.protocol.value_types import Payload


class Stage(IntEnum):
    QUEUED = 0
    PREPARING = 1  # The attempt holds a slot from this stage until it ends.
    CLAIMING = 2
    RUNNING = 3
    ENDED = 4


class CompleteAsync(BaseException):
    """Raised by `complete_later`. `except Exception` does not catch it."""


class IncompatibleDetails(BaseException):
    """Ends an attempt whose heartbeat details have a field that this build would drop."""


class WorkerServices(Struct, eq=False):
    """What a worker process provides to its activities."""

    resources: dict[Resource[Any], Any] = {}
    clients: Any = None  # from `starter.activity_clients`, or a subprocess's `ClientLink`


class RegisteredActivity(Struct, eq=False):
    definition: ActivityDefinition[..., Any]
    payload_processor: PayloadProcessor
    on_heartbeat: Callable[[Attempt], None]
    interceptors: Chain
    services: WorkerServices
    on_stream_write: Callable[[Attempt, str, str, int], None]  # with name, payload and size


class Attempt:
    # Defaults are class attributes, so that creating an attempt does not assign unused fields.
    stage = Stage.QUEUED
    started_at_s: float | None = None  # when the activity function was called
    claim_id = 0
    cancelled = False
    is_abandoned = False  # The worker is shutting down, and the attempt is to resume on another.
    awaits_result = False  # Its `def` function has returned an awaitable, which a task awaits.
    is_in_interceptor = False  # Its task runs, and not the thread or process of its function.
    unlogged_error: tuple[BaseException, Context] | None = None
    interrupt: Callable[[], object] | None = None
    interrupted_thread_ids: tuple[int, ...] = ()  # in which `raise_if_cancelled` has raised
    cleanup_thread_ids: frozenset[int] = frozenset()  # whose code has observed the cancellation
    details: Payload | None = None
    gaps: tuple[Gap, ...] = ()  # in the heartbeat details of an earlier attempt
    progress: float | None = None
    heartbeat_count = 0
    sent_heartbeat_count = 0
    heartbeat_sent_at_s = float("-inf")
    has_heartbeat_timer = False
    stream_sizes: dict[str, int] | None = None  # the bytes that it has written, by stream name

    def __init__(self, task: ActivityTask, activity: RegisteredActivity) -> None:
        self.task = task
        self.activity = activity
        self.subtasks: dict[Subtask, None] = {}  # Any thread may change it, so iterate over a copy.

    @property
    def is_async(self) -> bool:
        return self.awaits_result or self.activity.definition.is_async

    def cancel(self) -> None:
        if not self.cancelled:  # A repeated cancellation must not interrupt cleanup code.
            self.cancelled = True
            if (interrupt := self.interrupt) is not None:
                interrupt()

    def record_heartbeat(self, details: Payload | None, progress: float | None) -> None:
        if details is not None:
            self.details = details
        if progress is not None:
            self.progress = progress
        self.heartbeat_count += 1
        self.activity.on_heartbeat(self)

    def reject_late_write(self, stream_name: str) -> None:
        """The cleanup code of a cancelled attempt is not interrupted, and its item is dropped."""
        if not self.cancelled:
            raise RuntimeError(
                f"cannot write to stream {stream_name!r}: the attempt of activity "
                f"{self.task.activity.name} has ended; wait for its threads and tasks in it"
            )

    def record_cleanup(self) -> None:
        """Records that the current thread has observed the cancellation."""
        self.cleanup_thread_ids |= {threading.get_ident()}

    def may_have_ended_early(self) -> bool:
        """Whether its code observed the cancellation, and a retry can replace a partial result."""
        has_observed = self.is_async or bool(self.cleanup_thread_ids)
        return has_observed and not self.claim_id

    def raise_if_cancelled(self) -> None:
        """Raises once per thread, as asyncio does per task, so that cleanup code can heartbeat."""
        thread_id = threading.get_ident()
        if self.cancelled and thread_id not in self.interrupted_thread_ids:
            self.interrupted_thread_ids += (thread_id,)
            self.record_cleanup()
            raise asyncio.CancelledError


class Subtask:
    """A thread's job, an asyncio task or a set of processes that runs code of an attempt.

    With `is_background`, the activity may intend it to outlive the attempt, so only a cancellation
    stops it. Any other subtask is also stopped when its attempt fails.
    """

    def __init__(self, attempt: Attempt, *, is_background: bool = False) -> None:
        self.attempt = attempt
        self.is_background = is_background
        attempt.subtasks[self] = None

    def detach(self, _future: object = None) -> None:
        """Call when the subtask or its attempt has ended."""
        self.attempt.subtasks.pop(self, None)

    def is_cleaning_up(self) -> bool:
        return False

    def interrupt(self, is_final: bool) -> None:
        """Is called repeatedly. Only with `is_final` may it interrupt the subtask's cleanup."""

    def is_stopped(self, ignore_sleep: bool, ignore_blocked: bool) -> bool:
        """Whether the subtask has not ended, but can run no code except exception handlers.

        A thread that is sleeping, or blocked in another C call, counts only with the matching flag.
        """
        return False
