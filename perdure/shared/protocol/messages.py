"""The messages between roles, except for those in `requests`.

Any message may be lost, duplicated, delayed or reordered, so a sender resends until it sees the
effect. A member is a process that takes tasks: a decider, a worker or an SWF endpoint.
"""

from typing import Literal

from msgspec import Struct, field

from perdure.shared.protocol import value_types
from perdure.shared.protocol.builds import Announcement, CompatibilityResult, Gap, GapPolicy
from perdure.shared.protocol.decisions import AnyDecision
from perdure.shared.protocol.events import AnyEvent
from perdure.shared.protocol.requests import (
    AnyRequest,
    Message,
    Query,
    Reply,
    RequestAck,
    RequestExpired,
    Update,
)
from perdure.shared.protocol.streams import StreamChunk, StreamEntry
from perdure.shared.protocol.value_types import FailureInfo, Payload, Route, RunSpec, TaskToken

# Multicast addresses. Every role and client listens on `BROADCAST_TOPIC`.
COORDINATORS_TOPIC = "coordinators"
BROADCAST_TOPIC = "everyone"


# Membership


class DiscoveryRequest(Message, tag="RollCall"):
    """From any process when it connects. Each role that receives it replies with its heartbeat."""

    include_members: bool = False  # informational: true when a coordinator broadcasts it


class CoordinatorHeartbeat(Message, tag="CoordinatorPresence"):
    """Broadcast each heartbeat interval and when the sender's shards change, to route messages."""

    sequence_number: int
    name: str
    shard_count: int
    shard_epochs: dict[int, int]  # of its shards; among several claims, the highest epoch wins
    is_stopping: bool = False  # it is stopping or unhealthy, so its peers divide the shards
    shard_ticks: dict[int, int] = field(default_factory=dict)  # of its shards, as committed


class RouteRegistration(Struct, array_like=True, gc=False):
    route: Route
    slots: int | None = None  # a concurrency limit for this route, within the member's `slots`


class MemberHeartbeat(Message, tag="MemberPresence"):
    """Member to all coordinators, each heartbeat interval.

    A coordinator dispatches a task again if its token stays absent from `task_tokens`.
    """

    sequence_number: int
    role: Literal["decider", "worker", "swf"]
    name: str
    slots: int
    routes: list[RouteRegistration]
    task_tokens: list[TaskToken]
    state: Literal["serving", "draining", "gone"] = "serving"
    isolated_nonce: int = 0  # the nonce of a suspected poison task in its isolated start, or 0
    build: str = ""  # its key
    announcement: Announcement | None = None  # only in a first heartbeat, and after a discovery


class SlotUpdate(Message, tag="SlotUpdate"):
    """SWF endpoint to all coordinators: the routes whose number of waiting polls has changed.

    Unlike a heartbeat, it does not grow with the idle routes. The next heartbeat corrects an
    update that was lost or reordered.
    """

    slots: int
    routes: list[RouteRegistration]


class SidecarHeartbeat(Message, tag="Pulse"):
    """Sidecar to all coordinators: the worker `member` is alive, even if it sends nothing."""

    member: str


class PriorityHint(Message, tag="Preference"):
    """Between coordinators: the highest queued priority per route. Peers hold back lower ones."""

    sequence_number: int
    highest_priorities: list[tuple[Route, int]]


# Decision tasks


class DecisionTask(Message, tag="DecisionTask"):
    """Coordinator to decider, which replies with `DecisionTaskResult` or `DecisionTaskFailure`.

    The task covers the history up to `started_event_id`. `events` has the events after the start of
    the last completed decision task, or is empty if the decider must read them from the store. A
    cached run is valid only if it last decided under `last_decision_nonce`, which is 0 at first.

    A `speculative` task exists only to deliver `updates`. Its `DecisionTaskScheduled` and
    `DecisionTaskStarted` are not recorded yet, so the history ends at `started_event_id - 2`. If it
    yields no decisions, nothing is recorded and `last_decision_nonce` does not change.
    """

    task_token: TaskToken
    run_id: str
    workflow: RunSpec
    last_decision_nonce: int
    started_event_id: int
    time_ms: int
    events: list[AnyEvent]
    updates: tuple[Update, ...] = ()
    speculative: bool = False
    queue: str = ""  # in an SWF run: the task list, which its decider may have overridden
    gap_policy: GapPolicy = GapPolicy.STRICT


class QueryTask(Message, tag="QueryTask"):
    """Coordinator to decider, which sends the `Reply` directly to the address `reply_to`.

    The query sees the state after the decision task that started at `started_event_id`.
    """

    query: Query
    reply_to: str
    run_id: str
    workflow: RunSpec
    last_decision_nonce: int
    started_event_id: int
    last_event_id: int
    gap_policy: GapPolicy = GapPolicy.STRICT
    build_results: tuple[CompatibilityResult, ...] = ()  # of the builds that have returned it
    may_request_decision: bool = False


class QueryTaskReturned(Message, tag="QueryTaskReturned"):
    """Decider to coordinator, in place of a reply: it found gaps, or could not replay the run."""

    task: QueryTask
    build: str
    gaps: tuple[Gap, ...]
    has_failed: bool
    needs_decision: bool = False  # to record a default factory's value, which a reply could show


class TaskReport(Message):
    """Base of the messages from a member to a coordinator about one dispatched task."""

    task_token: TaskToken


class DecisionTaskResult(TaskReport, tag="DecisionMade"):
    decisions: list[AnyDecision]
    rejected_updates: dict[str, FailureInfo] | None = None  # by request id
    rejected_signals: tuple[tuple[int, str], ...] = ()  # (event id, reason), new in this task
    build: str = ""
    gaps: tuple[Gap, ...] = ()  # the coordinator may then discard the result
    awaited_handlers: tuple[str, ...] = ()  # as in `Run`


class DecisionChunk(Message, tag="DecisionChunk"):
    """A large result with a slice of its decisions. The next chunk waits for `DecisionChunkAck`."""

    result: DecisionTaskResult
    index: int
    is_last: bool


class DecisionChunkAck(Message, tag="DecisionChunkAck"):
    nonce: int


class DecisionTaskFailure(TaskReport, tag="DecisionStuck"):
    failure: FailureInfo  # the coordinator marks the run as stuck, and retries with backoff
    build: str = ""
    gaps: tuple[Gap, ...] = ()


class RunStuck(Message, tag="RunStuck"):
    """Coordinator to decider: its report has made the run stuck. It is not sent for a retry."""

    task_token: TaskToken
    run_id: str
    failure: FailureInfo | None = None  # unless the decider reported it


# Activity tasks


class ActivityTask(Message, tag="ActivityTask"):
    """Coordinator to worker: one attempt. It ends with `AttemptResult` or `TaskRejected`."""

    task_token: TaskToken
    run_id: str
    activity: value_types.ActivitySpec
    activity_id: str
    input: Payload | None
    attempt: int
    idempotency_key: str  # unique per call, and equal for all of its attempts
    last_heartbeat: Payload | None = None
    trace: str | None = None
    domain: str | None = None  # set if an SWF decider scheduled it
    suspected_poison: bool = False  # several workers crashed while it was assigned to them
    gap_policy: GapPolicy = GapPolicy.STRICT
    failure_count: int = 0  # of the earlier attempts; one that was lost does not count
    details_gap_policy: GapPolicy = GapPolicy.STRICT  # for `last_heartbeat`
    completed_input: Payload | None = None  # as in `OpenActivity`


class ClaimRequest(TaskReport, tag="Claim"):
    """Sent before starting an at-most-once task, or before giving any task to an SWF poller.

    It is resent until the coordinator replies with `ClaimGranted` or `CancelAttempt`.
    """

    claim_id: int  # new for each delivery of the task, so that a duplicate cannot share the grant
    identity: str | None = None


class ClaimGranted(Message, tag="Claimed"):
    task_token: TaskToken
    claim_id: int
    started_event_id: int
    previous_started_event_id: int = 0


class AttemptProgress(TaskReport, tag="Started"):
    """Reports an activity heartbeat, or the start of an attempt that does not finish quickly."""

    elapsed_ms: int
    heartbeat: bool = False
    details: Payload | None = None
    progress: float | None = None


class AttemptResult(TaskReport, tag="Finished"):
    """Resent until `ResultAck`. After "deferred", a request with the task token ends the task."""

    status: Literal["completed", "failed", "cancelled", "deferred", "incompatible"]
    elapsed_ms: int
    result: Payload | None = None  # unless "completed": the details of the last activity heartbeat
    failure: FailureInfo | None = None
    result_schema: str | None = None  # with "deferred": the JSON Schema of the result
    build: str = ""  # with "incompatible", which means that the activity was not called
    gaps: tuple[Gap, ...] = ()
    completed_input: Payload | None = None  # with "incompatible", in place of `gaps`


class AppendToStreams(TaskReport, tag="AppendToStreams"):
    """Resent until `StreamAck`. The attempt's next batch and its result wait until then."""

    sequence_number: int  # from 1, within the attempt
    chunks: list[StreamChunk]


class StreamAck(Message, tag="StreamAck"):
    nonce: int
    sequence_number: int
    is_rejected: bool  # the attempt is no longer current, so its other items are dropped too


class TaskRejected(TaskReport, tag="Returned"):
    """The member did not start the task, so the coordinator queues it again."""

    at_capacity: bool = True  # suspends dispatch of this route to it until `CapacityAvailable`


class CapacityAvailable(Message, tag="Ready"):
    """Worker to each coordinator: it has free slots again after a `TaskRejected`."""


type CancelReason = Literal["requested", "timeout", "reassigned", "unlisted"]


class CancelAttempt(Message, tag="Stop"):
    """Coordinator to worker, which replies with `AttemptResult` even if it had not started it.

    | reason       | meaning                                                                      |
    | "requested"  | The workflow cancelled the call, or its run has closed                       |
    | "timeout"    | The attempt has exceeded a timeout                                           |
    | "reassigned" | Nothing waits for the attempt to end, so the next one may be running         |
    | "unlisted"   | The worker's heartbeats omit the task. If it has the task, it ignores this   |
    """

    task_token: TaskToken
    reason: CancelReason = "requested"


class ResultAck(Message, tag="Settled"):
    """Coordinator to member: the `AttemptResult` of each nonce is committed or obsolete."""

    nonces: list[int]


# Outboxes, between coordinators. `source` and `target` are ids of workflows or limiters.


class OutboxBatch(Message, tag="Mail"):
    """The oldest requests from the outbox of `source` to `target`. Resent until `OutboxAck`."""

    source: str
    target: str
    requests: list[AnyRequest]
    tick: int | None = None  # of the target's shard, at a time when the outbox had these requests


class OutboxAck(Message, tag="MailReceipt"):
    source: str
    target: str
    replies: list[Reply]  # for a prefix of the batch's requests; the rest are sent again


# Monitoring


class StatusRequest(Message, tag="Survey"):
    """Client to coordinators, each of which replies with a `StatusResponse`."""

    request_id: str


class Backlog(Struct, array_like=True, gc=False):
    route: Route
    waiting: int
    running: int
    oldest_ms: int  # the time at which the oldest waiting task was queued; 0 if none waits
    incompatible: dict[str, int] = {}  # by cause: the waiting tasks that no live build can take


class StatusResponse(Message, tag="SurveyReply"):
    request_id: str
    members: dict[str, MemberHeartbeat]  # by address, with empty `task_tokens`
    running: dict[str, int]  # by address: how many tasks this coordinator has assigned
    backlog: list[Backlog]


class Subscribe(Message, tag="Subscribe"):
    """Client to all coordinators: requests `EventsCommitted`. It expires unless it is resent."""

    workflow_id: str | None = None  # None for all workflows
    stream_name: str | None = None  # requests `StreamCommitted` instead
    is_new: bool = False  # from a new reader of the stream, rather than a renewal


class StreamCommitted(Message, tag="StreamCommitted"):
    """Without `run_id`, it only tells the subscriber to read the store."""

    workflow_id: str
    name: str
    run_id: str = ""
    first_index: int = 0  # of `entries`
    discard_count: int = 0  # after this commit
    entries: list[StreamEntry] = field(default_factory=list)


class EventsCommitted(Message, tag="Committed"):
    workflow_id: str
    run_id: str
    events: list[AnyEvent]
    feed_index: int | None = None  # of its entry, if the shard has an event feed


type AnyMessage = (
    AnyRequest
    | Reply
    | RequestAck
    | RequestExpired
    | DiscoveryRequest
    | CoordinatorHeartbeat
    | MemberHeartbeat
    | SlotUpdate
    | SidecarHeartbeat
    | PriorityHint
    | DecisionTask
    | QueryTask
    | QueryTaskReturned
    | DecisionTaskResult
    | DecisionChunk
    | DecisionChunkAck
    | DecisionTaskFailure
    | RunStuck
    | ActivityTask
    | ClaimRequest
    | ClaimGranted
    | AttemptProgress
    | AttemptResult
    | AppendToStreams
    | StreamAck
    | TaskRejected
    | CapacityAvailable
    | CancelAttempt
    | ResultAck
    | OutboxBatch
    | OutboxAck
    | StatusRequest
    | StatusResponse
    | Subscribe
    | EventsCommitted
    | StreamCommitted
)
