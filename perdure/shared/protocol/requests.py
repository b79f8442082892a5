"""Requests to a workflow, and their replies.

A client sends a request to the coordinator that owns the workflow's shard; a run sends one through
its outbox. Both resend it, with the same `request_id`, until the `Reply` arrives. The coordinator
deduplicates by that id, so a request takes effect once.

A client stamps a request that changes a workflow with `tick`: the tick of the shard's clock that it
knew when it first sent the request. Copies expire `LIFETIME_TICKS` later, and a deduplication
record is kept for that long, so a copy always either finds the record or has expired.

`actor` names the user of the console, the HTTP API or the CLI, and is recorded in the request's
event. With `chain_id`, a `Run.start_request_id`, `run_id` also matches a later run of that chain.
"""

from enum import StrEnum
from typing import Literal

from msgspec import Struct

from perdure.shared.protocol import value_types
from perdure.shared.protocol.decisions import AnyDecision
from perdure.shared.protocol.value_types import FailureInfo, Outcome, ParentRef, Payload, TaskToken

# A shard's clock ticks once per heartbeat interval, and only while the shard has an owner.
LIFETIME_TICKS = 600
MESSAGE_ID_LIFETIME_TICKS = 86_400
# The reply to an update whose request id has this prefix is kept for `MESSAGE_ID_LIFETIME_TICKS`.
RETAINED_UPDATE_PREFIX = "retained-"


class Message(Struct, tag=True, array_like=True, gc=False):
    pass


class ErrorCode(StrEnum):
    NOT_FOUND = "not_found"
    ALREADY_STARTED = "already_started"
    CLOSED = "closed"  # the request requires an open run
    OPEN = "open"  # the request requires a closed run
    STUCK = "stuck"  # the decision task fails; `Reply.failure` has the traceback
    REJECTED = "rejected"  # a validator or a query raised, or no build handles the signal
    STALE_TASK_TOKEN = "stale_ticket"
    INVALID = "invalid"
    OVER_LIMIT = "over_limit"
    STORE_FULL = "store_full"


class Reply(Message, tag="Reply"):
    request_id: str
    run_id: str | None = None
    outcome: Outcome | None = None
    error_code: ErrorCode | None = None
    failure: FailureInfo | None = None  # set with `error_code`; its message is for the user
    cancel_requested: bool = False  # for the "heartbeat" report of `ReportActivity`
    result_schema: str | None = None  # for `CheckResult`; None if it is not known yet
    may_have_effect: bool = False  # with `error_code`: the request failed after it was accepted
    # These two are set only in a deduplication record.
    saved_tick: int | None = None  # None if it is kept until its run is deleted
    outbox_id: str | None = None  # the workflow whose outbox may still resend the request
    # These two are set if the request's message id was already used: by that request, and for that.
    original_request_id: str | None = None
    original_digest: Payload | None = None
    is_no_op: bool = False  # the request was accepted, but found nothing to change


class RequestAck(Message, tag="Pending"):
    """Coordinator to client: the request arrived and its `Reply` is pending; resend less often."""

    request_id: str
    run_id: str | None = None  # for a `Start`: the run that it started or attached to
    tick: int | None = None  # for an `Update`: it had no deduplication record at this tick


class RequestExpired(Message, tag="Expired"):
    """Coordinator to client: this copy was dropped, and an earlier one may have been applied."""

    request_id: str
    tick: int  # the shard's current tick


class Request(Message):
    request_id: str
    workflow_id: str


class Start(Request, tag="Start"):
    workflow: value_types.RunSpec
    input: Payload | None = None
    if_exists: value_types.IfExists = "fail"
    signal: value_types.SignalData | None = None  # recorded with the start, or sent to the open run
    wait: bool = False  # reply only when the workflow closes, as for `AwaitResult`
    parent: ParentRef | None = None
    signal_signature_digest: str = ""  # as in `Signal`
    tick: int | None = None
    update: Update | None = None  # stored with the start, or queued for the open run
    message_id: value_types.MessageId | None = None  # of `signal` or `update`
    actor: str | None = None


class AwaitResult(Request, tag="Await"):
    """The reply has the outcome when the workflow closes, or the error code `STUCK`."""

    run_id: str | None = None  # this run or its continuation, even if the workflow id was reused


class Signal(Request, tag="Signal"):
    name: str
    input: Payload | None = None
    run_id: str | None = None
    external: ParentRef | None = None
    signature_digest: str = ""  # of the sender's definition of the handler, if it has one
    tick: int | None = None
    context: Payload | None = None
    message_id: value_types.MessageId | None = None
    actor: str | None = None


class Query(Request, tag="Query"):
    """The coordinator forwards it in a `QueryTask`, and the decider sends the reply."""

    name: str
    input: Payload | None = None
    build: str | None = None  # if set, only this build may answer, and the query does not wait
    run_id: str | None = None
    context: Payload | None = None


class Update(Request, tag="Update"):
    """The reply has the handler's outcome, or the error code `REJECTED` from the validator."""

    name: str
    input: Payload | None = None
    run_id: str | None = None
    tick: int | None = None
    context: Payload | None = None
    message_id: value_types.MessageId | None = None
    wait: bool = True  # if false, the reply is sent on acceptance, and may have no outcome
    actor: str | None = None


class AwaitUpdate(Request, tag="AwaitUpdate"):
    """The reply is the final one to the `Update` whose request id is `update_id`."""

    update_id: str


class Cancel(Request, tag="Cancel"):
    run_id: str | None = None
    external: ParentRef | None = None
    start_request_id: str | None = None  # cancel only a run in the chain that this request started
    tick: int | None = None
    actor: str | None = None
    chain_id: str | None = None


class Terminate(Request, tag="Terminate"):
    reason: str | None = None
    details: Payload | None = None
    child_policy: value_types.ClosePolicy | None = None
    run_id: str | None = None
    start_request_id: str | None = None
    tick: int | None = None
    actor: str | None = None
    chain_id: str | None = None


class Pause(Request, tag="Pause"):
    run_id: str | None = None
    tick: int | None = None
    actor: str | None = None
    chain_id: str | None = None


class Resume(Request, tag="Resume"):
    run_id: str | None = None
    tick: int | None = None
    actor: str | None = None
    chain_id: str | None = None


class RetryNow(Request, tag="RetryNow"):
    """Cancels the retry backoff of `activity_id`, or else of all activity and decision tasks."""

    activity_id: str | None = None
    run_id: str | None = None
    tick: int | None = None
    actor: str | None = None
    chain_id: str | None = None


class Fork(Request, tag="Fork"):
    """Starts a run from a copy of the history of `source`, up to `last_event_id` at most.

    With the source's own workflow id it is a retry: later signals and results are carried over.
    A codec may encode equal inputs differently, so calls are then matched by a keyed digest. The
    client computes those of the later calls, and the decider those of the new run's calls.
    """

    source: value_types.RunRef
    last_event_id: int
    tick: int | None = None
    actor: str | None = None
    digest_key: Payload | None = None
    input_digests: dict[int, str] = {}  # by event id


class DeleteRun(Request, tag="Remove"):
    """Deletes one closed run: the latest, unless `run_id` names an earlier one."""

    run_id: str | None = None
    request_ids: tuple[str, ...] = ()  # the deduplication records to delete with the run
    tick: int | None = None


class PackHistory(Request, tag="PackHistory"):
    """Queues a closed run's history for packing. The reply does not wait for that."""

    run_id: str


class IndexRun(Request, tag="IndexRun"):
    """Adds a run that an earlier release stored to every index, unless it has been deleted."""

    run_id: str


class ReportActivity(Request, tag="ReportActivity"):
    """Reports on an attempt from outside a worker. "schema" only reads the result's JSON Schema."""

    task_token: TaskToken
    report: Literal["completed", "failed", "cancelled", "heartbeat", "schema"]
    payload: Payload | None = None
    failure: FailureInfo | None = None
    tick: int | None = None


class CheckResult(Request, tag="CheckResult"):
    """Asks for the JSON Schema of an attempt's result or, with `payload`, for its validation.

    For the latter, the coordinator sets the last two fields and forwards the request to a worker,
    whose reply has an outcome: the payload to report, or a failure.
    """

    task_token: TaskToken
    payload: Payload | None = None
    activity: value_types.ActivitySpec | None = None
    reply_to: str = ""


class ReportDecision(Request, tag="ReportDecision"):
    """Completes the decision task of an SWF decider, as `RespondDecisionTaskCompleted` does."""

    task_token: TaskToken
    decisions: list[AnyDecision]
    execution_context: Payload | None = None
    queue: str | None = None  # overrides the run's task list for later decision tasks
    queue_timeout_ms: int | None = None  # if set, the override ends when one of them times out
    tick: int | None = None


# These are sent only through outboxes, between runs and limiters.


class SubscribeToCompletion(Request, tag="Follow"):
    """Requests a `CompletionNotification`. If the workflow is closed, the reply has the outcome."""

    subscriber_ref: ParentRef
    start_request_id: str | None = None  # subscribe only to the chain that this request started


class CompletionNotification(Request, tag="Closed"):
    """From a workflow that has closed, to its parent and to each other subscriber."""

    subscriber_ref: ParentRef
    closed_workflow_id: str
    closed_run_id: str
    outcome: Outcome


class AcquirePermit(Request, tag="Acquire"):
    """Run to limiter, before each attempt of a limited activity. `GrantPermit` follows in time."""

    permit_id: int
    task_key: int
    limit: value_types.LimitPolicy
    priority: int


class GrantPermit(Request, tag="Grant"):
    permit_id: int
    task_key: int


class ReleasePermit(Request, tag="Release"):
    """Run to limiter, when the attempt ends. Under a rate limit, also when it starts."""

    permit_id: int
    attempt_started: bool  # if true, the permit counts against the rate
    attempt_ended: bool  # if true, it no longer counts against the concurrency


type AnyRequest = (
    Start
    | AwaitResult
    | AwaitUpdate
    | Signal
    | Query
    | Update
    | Cancel
    | Terminate
    | Pause
    | Resume
    | RetryNow
    | Fork
    | DeleteRun
    | PackHistory
    | IndexRun
    | ReportActivity
    | CheckResult
    | ReportDecision
    | SubscribeToCompletion
    | CompletionNotification
    | AcquirePermit
    | GrantPermit
    | ReleasePermit
)

ControlRequest = Cancel | Terminate | Pause | Resume | RetryNow
AttributedRequest = Start | Signal | Update | Fork | ControlRequest  # these have an `actor`
# The requests that change a workflow, and so are deduplicated.
ChangeRequest = (
    Start
    | Signal
    | Update
    | Cancel
    | Terminate
    | Pause
    | Resume
    | RetryNow
    | Fork
    | DeleteRun
    | ReportActivity
    | ReportDecision
)
