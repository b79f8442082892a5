"""What a coordinator stores beside a history: a header and pending items per workflow or limiter.

These records are stored as arrays, so a new field must be last and have a default.
"""

from enum import StrEnum, auto

import msgspec
from msgspec import Struct

from perdure.shared.protocol import keys, value_types
from perdure.shared.protocol.builds import CompatibilityResult, Ranking
from perdure.shared.protocol.events import ActivityTaskScheduled, AnyEvent
from perdure.shared.protocol.requests import AnyRequest, Update
from perdure.shared.protocol.streams import AttemptStreams, StreamState
from perdure.shared.protocol.value_types import FailureInfo, ParentRef, Payload, Route, Status

DECISION_KEY = 0


class PendingItem(Struct, tag=True, array_like=True, gc=False):
    key: int  # the id of the event that created it, or a negative serial number
    due_ms: int  # its next deadline; 0 if it has none


class PendingTask(PendingItem):
    """Work for a decider or a worker."""

    queued_ms: int = 0  # when it entered its task queue; 0 while it is not queued
    nonce: int = 0  # of its current task token; 0 while it is not dispatched
    member: str = ""  # the address that it is assigned to; empty once it is deferred
    dispatched_ms: int = 0
    claim_id: int = 0
    crash_count: int = 0  # weighted count of members that crashed while it was assigned to them
    failure_count: int = 0
    first_failure: FailureInfo | None = None
    latest_failure: FailureInfo | None = None
    not_before_ms: int = 0  # the end of a start delay or of a retry backoff

    @property
    def is_in_backoff(self) -> bool:
        return bool(self.not_before_ms and self.failure_count)


class OpenDecision(PendingTask, tag="OpenDecision"):
    scheduled_event_id: int = 0
    started_event_id: int = 0
    started_ms: int = 0
    next_scheduled_event_id: int = 0  # the one task that may be scheduled behind it
    closing: bool = False  # a close decision was discarded, so new signals are deferred
    speculative: bool = False  # exists only to deliver updates, and may leave no events
    unseen_signal_count: int = 0  # recorded since it started
    unseen_signal_bytes: int = 0
    has_unseen_cancel: bool = False
    has_updates: bool = False  # it was dispatched with updates, which are not stored
    build_results: tuple[CompatibilityResult, ...] = ()


class ActivityState(StrEnum):
    """The transitions between these are in `coordinator.state.activity_transitions`."""

    READY = auto()  # may be queued; an activity stays in this state only while its run is paused
    DELAYED = auto()  # waits for its start delay or retry backoff
    AWAITING_PERMIT = auto()
    QUEUED = auto()
    DISPATCHED = auto()  # assigned to a member, which has not reported a start
    STARTED = auto()
    DEFERRED = auto()  # started and no longer assigned: the result will be reported by task token


class OpenActivity(PendingTask, kw_only=True, tag="OpenActivity"):
    attempt: int = 1
    started_event_id: int = 0
    started_ms: int = 0  # of this attempt
    identity: str | None = None
    waiting_since_ms: int = 0  # when this attempt's schedule-to-start timeout began
    heartbeat_ms: int = 0
    heartbeat_details: Payload | None = None
    progress: float | None = None
    cancel_event_id: int = 0
    permit_id: int = 0  # of the permit requested from its limiter
    permit_granted: bool = False
    # Set if a fork copied it: the run that scheduled it, and when its timeouts restarted.
    scheduling_run_id: str = ""
    timeouts_restarted_ms: int = 0
    scheduled_event: ActivityTaskScheduled
    input_in_history: bool = False  # only in the store: `scheduled_event` omits a long input
    result_schema: str | None = None  # set by the worker that deferred it
    # Whether `member` is an SWF endpoint rather than a worker. Release 0.1.0 did not store it.
    member_is_poller: bool | None = None
    build_results: tuple[CompatibilityResult, ...] = ()
    # The timeout that this attempt has exceeded. It takes effect when the attempt has stopped.
    expired_timeout: value_types.TimeoutType | None = None
    streams: AttemptStreams | None = None
    # The input with the values of the default factories that it needed. It replaces the original.
    completed_input: Payload | None = None

    @property
    def is_in_backoff(self) -> bool:
        return self.state is ActivityState.DELAYED and self.attempt > 1

    @property
    def state(self) -> ActivityState:
        if self.nonce:
            if not self.member:
                return ActivityState.DEFERRED
            return ActivityState.STARTED if self.started_ms else ActivityState.DISPATCHED
        if self.queued_ms:
            return ActivityState.QUEUED
        if self.not_before_ms:
            return ActivityState.DELAYED
        if self.permit_id and not self.permit_granted:
            return ActivityState.AWAITING_PERMIT
        return ActivityState.READY


class AbandonedAttempt(PendingItem, tag="Orphan"):
    """A cancelled attempt whose result is unused. It holds its slot and permit until it ends."""

    task_key: int
    nonce: int
    member: str
    route: Route
    limit_key: str | None = None
    permit_id: int = 0
    is_awaited: bool = False  # by the workflow's parent and by the activities of its next run


class OpenTimer(PendingItem, tag="OpenTimer"):
    timer_id: str


class WorkflowTimeout(PendingItem, tag="Deadline"):
    """The workflow's timeout."""


class OpenChild(PendingItem, tag="OpenChild"):
    """A child workflow or, if `close_policy` is None, an external workflow that is awaited."""

    workflow_id: str
    parent_ref: ParentRef  # refers to an earlier run after continue-as-new
    start_request_id: str = ""  # the request that starts it
    name: str = ""
    close_policy: value_types.ClosePolicy | None = None
    started_event_id: int = 0
    run_id: str = ""
    ignores_start: bool = False  # as in its `StartChildWorkflowExecution`


class CompletionSubscriber(PendingItem, tag="Follower"):
    subscriber_ref: ParentRef


class OpenUpdate(PendingItem, tag="OpenUpdate"):
    update_id: str
    name: str


class QueuedUpdate(PendingItem, tag="QueuedUpdate"):
    """The update of an update-with-start, until it is accepted or rejected."""

    update: Update


class RunPermit(PendingItem, tag="RunPermit"):
    """A limited workflow's permit. With a start delay, it is requested at `due_ms`."""

    permit_id: int
    limit: value_types.LimitPolicy
    granted: bool = False


class OutboxEntry(PendingItem, tag="Letter"):
    """A request to another workflow or a limiter. It is removed when the receiver has committed."""

    request: AnyRequest
    initiated_ref: ParentRef | None = None  # the `...Initiated` event that the reply resolves
    decision_task_completed_event_id: int = 0
    control: Payload | None = None


class Permit(PendingItem, tag="Permit"):
    """One attempt's permit: waiting or granted. Its rate token is returned at `due_ms`."""

    permit_id: int
    workflow_id: str
    task_key: int
    limit: value_types.LimitPolicy
    priority: int
    granted: bool = False
    attempt_started: bool = False
    attempt_ended: bool = False


class ReusableResult(PendingItem, tag="Spare"):
    """In a retried run: the source run's later results for one call, for equal calls to reuse."""

    call_hash: str
    closing_events: list[AnyEvent]


type AnyItem = (
    OpenDecision
    | OpenActivity
    | AbandonedAttempt
    | OpenTimer
    | WorkflowTimeout
    | OpenChild
    | CompletionSubscriber
    | OpenUpdate
    | QueuedUpdate
    | RunPermit
    | OutboxEntry
    | Permit
    | ReusableResult
)


class EvictedBacklog(Struct, array_like=True, gc=False):
    """An evicted workflow's queued tasks on one route, and their entry in the route's index."""

    route: Route
    task_count: int
    index_entry: bytes
    ranking: Ranking | None = None


class SwfRunState(Struct, array_like=True, gc=False):
    """State that only a run in an SWF domain has."""

    queue: str | None = None  # the decider's override of the run's task list
    queue_timeout_ms: int | None = None  # if set, the override ends when a decision task times out
    context_event_id: int = 0  # the latest event that has an execution context
    activity_scheduled_ms: int = 0


class Run(Struct, array_like=True, gc=False):
    workflow_id: str
    run_id: str
    workflow: value_types.RunSpec
    started_ms: int
    start_request_id: str  # unchanged by continue-as-new
    status: Status = Status.RUNNING
    closed_ms: int = 0
    last_event_id: int = 0
    last_event_ms: int = 0
    last_decision_nonce: int = 0  # the nonce of the last applied decision
    previous_started_event_id: int = 0
    sticky_decider: str = ""  # the decider that made that decision, and so has the run cached
    parent: ParentRef | None = None
    cancel_requested: bool = False
    continued_from: str | None = None
    continued_as: str | None = None
    rejected_signals: tuple[tuple[int, str], ...] = ()  # the most recent, as event id and reason
    pending_signal_count: int = 0  # signals that no applied decision has seen
    pending_signal_bytes: int = 0
    forked_from: value_types.RunRef | None = None
    swf: SwfRunState | None = None
    build: str | None = None  # the key of the build that made the last applied decision
    awaited_handlers: tuple[str, ...] = ()  # those that delay its return, such as "signal pay"
    history_bytes: int = 0  # omits the events that release 0.1.0 wrote
    streams: dict[str, StreamState] | None = None  # by name

    def list_stream_logs(self) -> list[tuple[str, int]]:
        """Returns the key and the length of each non-empty log of the run's streams."""
        logs = []
        for name, stream in self.streams.items() if self.streams else ():
            key_fields = self.workflow_id, self.run_id, name
            logs.append((keys.build_stream_key(*key_fields), stream.entry_count))
            if stream.discard_count:
                logs.append((keys.build_stream_discards_key(*key_fields), stream.discard_count))
        return logs

    def list_index_keys(self) -> list[str]:
        """Returns the visibility indexes that have this run, apart from an SWF domain's."""
        index_keys = [keys.build_status_index_key(self.status)]
        if self.status is not Status.CONTINUED:
            index_keys += keys.ALL_RUNS_INDEX, keys.build_type_index_key(self.workflow.name)
            index_keys += map(keys.build_tag_index_key, self.workflow.tags)
        return index_keys

    def get_route(self, task: PendingTask | None = None) -> Route:
        """Returns the route of an activity, or else that of the run's decision tasks."""
        workflow = self.workflow
        if type(task) is OpenActivity:
            spec = task.scheduled_event.activity
            return Route("activity", spec.queue, spec.name, spec.version, workflow.domain)
        queue = (self.swf and self.swf.queue) or workflow.queue
        return Route("decision", queue, workflow.name, workflow.version, workflow.domain)


class Header(Struct, array_like=True, gc=False):
    run: Run | None = None  # None for a limiter, and after the latest run is deleted
    inline_items: list[AnyItem] = []  # a few small items; each other item has its own table field
    last_serial: int = 0
    due_ms: int = 0  # the time of its entry in the due index
    in_busy_index: bool = False
    evicted_backlogs: tuple[EvictedBacklog, ...] = ()
    past_run_count: int = 0
    last_expiry_entry: str = ""  # its greatest entry in the expiry index, without the workflow id


encode_state = msgspec.msgpack.Encoder().encode
decode_header = msgspec.msgpack.Decoder(Header).decode
decode_run = msgspec.msgpack.Decoder(Run).decode
decode_item = msgspec.msgpack.Decoder[AnyItem](AnyItem).decode
