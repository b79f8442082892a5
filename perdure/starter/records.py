"""The records that a client returns. `msgspec.to_builtins` converts them to JSON values."""

from datetime import UTC, datetime, timedelta
from typing import Any, Literal, Self

from msgspec import Struct

from perdure.shared.protocol.attributes import decode_attributes
from perdure.shared.protocol.events import AnyEvent
from perdure.shared.protocol.state import Run
from perdure.shared.protocol.value_types import ClosePolicy, FailureInfo, Route, RunRef, Status

EPOCH = datetime.fromtimestamp(0, UTC)

# "limited" waits for a `Limit` permit, and "deferred" for completion by task token.
type ActivityState = Literal["queued", "running", "delayed", "retrying", "limited", "deferred"]


def to_datetime(time_ms: int) -> datetime:
    return EPOCH + timedelta(milliseconds=time_ms)


def to_optional_datetime(time_ms: int) -> datetime | None:
    return to_datetime(time_ms) if time_ms else None


def to_epoch_ms(time: datetime) -> int:
    """Treats a naive `time` as local, as the standard library does."""
    return (time.astimezone(UTC) - EPOCH) // timedelta(milliseconds=1)


class RunInfo(Struct, kw_only=True):
    id: str
    run_id: str
    type: str
    status: Status
    queue: str
    priority: int
    tags: tuple[str, ...]
    started: datetime
    closed: datetime | None
    event_count: int
    parent: RunRef | None
    continued_from: str | None  # this and `continued_as` are run ids of the same workflow id
    continued_as: str | None
    forked_from: RunRef | None = None  # the source run of a fork or a retry
    attributes: dict[str, Any] = {}

    @classmethod
    def from_run(cls, run: Run) -> Self:
        return cls(
            id=run.workflow_id,
            run_id=run.run_id,
            type=run.workflow.name,
            status=run.status,
            queue=run.workflow.queue,
            priority=run.workflow.priority,
            tags=run.workflow.tags,
            started=to_datetime(run.started_ms),
            closed=to_optional_datetime(run.closed_ms),
            event_count=run.last_event_id,
            parent=RunRef(run.parent.workflow_id, run.parent.run_id) if run.parent else None,
            continued_from=run.continued_from,
            continued_as=run.continued_as,
            forked_from=run.forked_from,
            attributes=decode_attributes(run.workflow.attributes),
        )


class Page(Struct):
    runs: list[RunInfo]
    cursor: str | None  # of the next page, if there is one
    scanned_count: int = 0  # about how many runs were examined for this page
    scanned_to: datetime | None = None  # the start time at which the next page continues


class PendingActivity(Struct, kw_only=True):
    id: str
    event_id: int
    name: str
    version: str
    queue: str
    state: ActivityState
    attempt: int
    scheduled: datetime
    started: datetime | None
    next_attempt: datetime | None
    worker: str | None
    progress: float | None
    heartbeat: Any  # the latest details, as plain JSON values
    last_failure: FailureInfo | None
    cancel_requested: bool
    served: bool | None  # whether a live worker can run it; None if no coordinator responded
    incompatibility: str | None  # why no live build can run it, if one serves its queue


class PendingTimer(Struct):
    id: str
    event_id: int
    fires: datetime


class PendingChild(Struct):
    id: str
    run_id: str | None
    type: str
    event_id: int
    on_parent_close: ClosePolicy | None  # None for an awaited workflow that is not a child


class RejectedSignal(Struct):
    event_id: int
    reason: str


class Description(RunInfo, kw_only=True):
    waiting_for: list[str] = []
    activities: list[PendingActivity] = []
    timers: list[PendingTimer] = []
    children: list[PendingChild] = []
    updates: list[str] = []
    stuck: FailureInfo | None = None
    rejected_signals: list[RejectedSignal] = []
    cancel_requested: bool = False
    failure: FailureInfo | None = None
    result: Any = None  # as plain JSON values
    archived: bool = False
    build_id: str | None = None  # of the build that made its latest decision
    streams: list[str] = []  # the names of those that this run has written to


class RepairResult(Struct):
    id: str
    run_id: str
    done: bool
    note: str


class WatchEvent(Struct):
    workflow_id: str
    run_id: str
    event: AnyEvent

    @property
    def cursor(self) -> str:
        """The value of `after` with which a watch of this workflow resumes at the next event."""
        return f"{self.run_id}:{self.event.id}"


class WorkerInfo(Struct, kw_only=True):
    name: str
    role: str
    address: str
    state: str
    slots: int
    running: int
    serving: list[Route]
    build_id: str  # empty for an SWF endpoint, and for a process of release 0.1.0


class BuildInfo(Struct):
    id: str
    members: list[WorkerInfo]  # its live deciders and workers
    open_run_count: int  # the open runs that no other live build can continue


class QueueInfo(Struct, kw_only=True):
    kind: str
    queue: str
    name: str
    version: str
    domain: str | None
    waiting: int
    running: int
    oldest: datetime | None  # when the oldest waiting task was queued
    workers: int
