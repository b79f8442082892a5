"""The value types that events, decisions and messages have in common.

A `Value` is stored as a map that omits each field that equals its default, so both the field names
and the defaults are part of the stored format.
"""

from enum import StrEnum
from typing import Annotated, Literal

from msgspec import Meta, Struct

from perdure.shared.protocol.attributes import StoredAttributes

# User data, opaque to the engine: JSON from `payloads.codec`, or the string from an SWF client.
# It is text so that a Redis Lua script can print a history: Lua cannot unpack msgpack binaries.
# The title marks the fields that encryption and blob storage apply to.
type Payload = Annotated[str, Meta(title="payload")]

type ClosePolicy = Literal["terminate", "cancel", "abandon"]
type IfExists = Literal["fail", "attach", "rerun"]
type TimeoutType = Literal["START_TO_CLOSE", "SCHEDULE_TO_START", "SCHEDULE_TO_CLOSE", "HEARTBEAT"]

DEFAULT_QUEUE = "default"
ANY_QUEUE = "perdure:any"  # of a task by name, until a worker has announced its activity


class Status(StrEnum):
    RUNNING = "running"
    STUCK = "stuck"  # its latest decision task failed, and is being retried
    PAUSED = "paused"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    TERMINATED = "terminated"
    TIMED_OUT = "timed_out"
    CONTINUED = "continued"  # continued as new, so a later run of the workflow exists


OPEN_STATUSES = frozenset({Status.RUNNING, Status.STUCK, Status.PAUSED})


class Value(Struct, frozen=True, omit_defaults=True, gc=False):
    pass


class FailureInfo(Value, frozen=True):
    """A serialized exception. Decoding one never imports a module that it names."""

    type: str
    message: str = ""
    details: Payload | None = None
    traceback: str = ""
    lineage: tuple[str, ...] = ()  # "module.Class" of the exception's class, then of its bases
    retryable: bool = True
    cause: FailureInfo | None = None
    members: tuple[FailureInfo, ...] = ()  # the sub-exceptions of an exception group
    retry_after_ms: int = 0  # the minimum delay before the next attempt


class RetryPolicy(Value, frozen=True):
    attempts: int | None = 10  # the maximum, including the first; None for unlimited
    initial_ms: int = 1_000
    backoff: float = 2.0
    maximum_ms: int = 60_000
    never: tuple[str, ...] = ()  # non-retryable error types, matched against `FailureInfo.lineage`


class LimitPolicy(Value, frozen=True):
    key: str
    concurrency: int | None = None
    rate: int | None = None
    per_ms: int = 1_000  # the rate window: at most `rate` attempts start in this period


class ActivitySpec(Value, frozen=True):
    """The type and options of an activity call: everything except its input."""

    name: str
    version: str = ""
    queue: str = DEFAULT_QUEUE
    idempotent: bool = True
    retry: RetryPolicy = RetryPolicy()
    timeout_ms: int | None = None
    total_timeout_ms: int | None = None
    queue_timeout_ms: int | None = None
    heartbeat_timeout_ms: int | None = None
    priority: int = 0
    delay_ms: int = 0
    limit: LimitPolicy | None = None
    context: Payload | None = None  # None for the run's; see `shared.context_propagation`


class RunSpec(Value, frozen=True):
    """The type and options of a workflow start: everything except its id and input."""

    name: str
    version: str = ""
    queue: str = DEFAULT_QUEUE
    timeout_ms: int | None = None  # spans continue-as-new, except in an SWF run
    priority: int = 0
    tags: tuple[str, ...] = ()
    delay_ms: int = 0
    trace: str | None = None  # W3C traceparent
    # A run with a domain is an SWF run: SWF pollers decide it, with SWF's semantics.
    domain: str | None = None
    decision_timeout_ms: int | None = None
    child_policy: ClosePolicy = "terminate"
    lambda_role: str | None = None
    context: Payload | None = None  # in a decision, None for that of the deciding run
    limit: LimitPolicy | None = None
    # A run with an activity is a standalone task: the coordinator schedules it, with no decider.
    activity: ActivitySpec | None = None
    attributes: StoredAttributes = ()
    # For a task by name, the fields of `activity` that override its definition's.
    activity_overrides: tuple[str, ...] | None = None

    def get_route(self) -> Route:
        return Route("decision", self.queue, self.name, self.version, self.domain)


class RunRef(Value, frozen=True):
    workflow_id: str
    run_id: str


class ParentRef(Value, frozen=True):
    workflow_id: str
    run_id: str
    initiated_event_id: int  # the `...Initiated` event in that run's history


class SignalData(Value, frozen=True):
    name: str
    input: Payload | None = None
    context: Payload | None = None


class MessageId(Value, frozen=True):
    """A caller's idempotency key for a signal or an update."""

    id: str
    digest: Payload  # of the handler's name and arguments; a payload, so that a codec encrypts it


class Outcome(Value, frozen=True):
    """The final status of a run or an update, with its result or failure."""

    status: Status
    result: Payload | None = None
    failure: FailureInfo | None = None  # also holds the reason of a termination or a cancellation


class Route(Struct, frozen=True, array_like=True, gc=False, cache_hash=True):
    """The key that matches tasks with members. A member's heartbeat lists the routes it serves."""

    kind: Literal["decision", "activity"]
    queue: str
    name: str
    version: str = ""
    domain: str | None = None

    def can_serve(self, task_route: Route) -> bool:
        if task_route.queue == ANY_QUEUE and task_route.domain is None:
            version = task_route.version or self.version
            return self == Route(task_route.kind, self.queue, task_route.name, version)
        if self.kind != task_route.kind or self.queue != task_route.queue:
            return False
        if self.domain is not None:  # an SWF poller accepts any type on its task list
            return self.domain == task_route.domain
        if task_route.domain is None:
            return self == task_route
        # An SWF activity type always has a version. An unversioned activity serves any version.
        same_type = self.name == task_route.name and self.version in ("", task_route.version)
        return same_type and self.kind == "activity"


class TaskToken(Struct, frozen=True, array_like=True, gc=False):
    """Identifies one dispatch of a task. Only the latest dispatch's nonce is valid in a report."""

    workflow_id: str
    task_key: int  # an activity's scheduled event id; 0 for the run's decision task
    nonce: int
