"""Converts a run's outcome, or a request's rejection, to the exception that the caller catches."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from perdure.shared import errors
from perdure.shared.payloads.failures import decode_failure, summarize_failure
from perdure.shared.protocol.requests import ErrorCode, Reply
from perdure.shared.protocol.value_types import FailureInfo, Outcome, Payload, Status

_ERROR_CLASSES: dict[ErrorCode, type[errors.PerdureError]] = {
    ErrorCode.NOT_FOUND: errors.WorkflowNotFound,
    ErrorCode.ALREADY_STARTED: errors.AlreadyStarted,
    ErrorCode.CLOSED: errors.WorkflowClosed,
    ErrorCode.OPEN: errors.WorkflowOpen,
    ErrorCode.REJECTED: errors.SignalRejected,  # queries and updates have their own classes
    ErrorCode.STALE_TASK_TOKEN: errors.StaleToken,
    ErrorCode.OVER_LIMIT: errors.LimitExceeded,
    ErrorCode.STORE_FULL: errors.LimitExceeded,
}


def build_rejection_error(workflow_id: str, reply: Reply) -> errors.PerdureError:
    assert reply.error_code is not None
    failure = reply.failure or FailureInfo("Refused", reply.error_code.value)
    error = _ERROR_CLASSES.get(reply.error_code, errors.PerdureError)(failure.message)
    if reply.error_code is ErrorCode.STUCK:
        error = build_stuck_error(workflow_id, failure)
    if reply.may_have_effect:
        return errors.OutcomeUnknown(f"the update may have taken effect, but {error}")
    return error


def raise_if_rejected(
    workflow_id: str, reply: Reply, error_class: type[Exception], prefix: str
) -> None:
    """`error_class` is for an exception that a query or a validator raised."""
    if reply.error_code is ErrorCode.REJECTED and (failure := reply.failure) is not None:
        raise error_class(f"{prefix}: {summarize_failure(failure)}") from decode_failure(failure)
    if reply.error_code is not None:
        raise build_rejection_error(workflow_id, reply)


@contextmanager
def report_partial_effect(description: str, has_effect: Callable[[], object]) -> Iterator[None]:
    """Once `has_effect()`, replaces an error that would say that the call did nothing."""
    try:
        yield
    except errors.PerdureError as error:
        if isinstance(error, errors.OutcomeUnknown) or not has_effect():
            raise
        raise errors.OutcomeUnknown(f"{description}, and then: {error}") from error


def build_stuck_error(workflow_id: str, failure: FailureInfo) -> errors.WorkflowStuck:
    summary = f"workflow {workflow_id!r} is stuck: {summarize_failure(failure)}"
    return errors.WorkflowStuck(f"{summary}\n{failure.traceback}".rstrip())


def unwrap_outcome(workflow_id: str, outcome: Outcome) -> Payload | None:
    """Returns the result of a completed run, and raises for any other outcome."""
    status, failure = outcome.status, outcome.failure
    if status is Status.COMPLETED:
        return outcome.result
    label = f"workflow {workflow_id!r}"
    if status is Status.CANCELLED:
        raise errors.WorkflowCancelled(f"{label} was cancelled")
    if status is Status.TIMED_OUT:
        raise errors.WorkflowTimedOut(f"{label} timed out")
    if status is Status.TERMINATED:
        reason = f": {failure.message}" if failure and failure.message else ""
        raise errors.WorkflowTerminated(f"{label} was terminated{reason}")
    assert failure is not None
    cause = decode_failure(failure)
    raise errors.WorkflowFailed(f"{label} failed: {summarize_failure(failure)}") from cause
