"""Builds replies to requests, and makes the checks that several requests share."""

from perdure.coordinator.state.mutable_state import MutableState
from perdure.shared.protocol.requests import ControlRequest, ErrorCode, Fork, Reply, Request, Start
from perdure.shared.protocol.state import Run
from perdure.shared.protocol.value_types import FailureInfo


def accept_request(state: MutableState, request: Request, is_no_op: bool = False) -> Reply:
    """Returns a success reply, and saves it so that a duplicate request has no effect."""
    return state.save_reply(Reply(request.request_id, state.run.run_id, is_no_op=is_no_op))


def reject_request(state: MutableState, request: Request, code: ErrorCode, message: str) -> Reply:
    failure = FailureInfo(code.value, message)
    return Reply(request.request_id, state.run.run_id or None, error_code=code, failure=failure)


def reject_as_stuck(state: MutableState, request_id: str) -> Reply:
    failure = state.decision_task.latest_failure if state.decision_task else None
    return Reply(request_id, state.run.run_id, error_code=ErrorCode.STUCK, failure=failure)


def reject_unless_open(
    state: MutableState, request: Request, run_id: str | None = None, start_id: str | None = None
) -> Reply | None:
    """The run must also have the given run id and start request id, where they are not None."""
    workflow_id, run, code = state.workflow_id, state.run, ErrorCode.NOT_FOUND
    if start_id not in (None, run.start_request_id):
        message = f"workflow {workflow_id!r} was not started by request {start_id}"
    elif run_id is not None and not (state.exists and _matches_run(run, request, run_id)):
        message = f"workflow {workflow_id!r} has no open run {run_id}"
    elif not state.exists:
        message = f"there is no workflow with the id {workflow_id!r}"
    elif not state.is_open:
        code, message = ErrorCode.CLOSED, f"workflow {workflow_id!r} has ended: {run.status}"
    else:
        return None
    return reject_request(state, request, code, message)


def _matches_run(run: Run, request: Request, run_id: str) -> bool:
    if run_id == run.run_id:
        return True
    return isinstance(request, ControlRequest) and request.chain_id == run.start_request_id


def reject_if_unsupported(state: MutableState, request: Request, label: str) -> Reply | None:
    if state.semantics.supports_extensions:
        return None
    message = f"workflow {state.workflow_id!r} is an SWF run, which does not support {label}"
    return reject_request(state, request, ErrorCode.INVALID, message)


def reject_if_task(state: MutableState, request: Request, label: str) -> Reply | None:
    if state.run.workflow.activity is None:
        return None
    message = f"{state.workflow_id!r} is a standalone task, which does not support {label}"
    return reject_request(state, request, ErrorCode.INVALID, message)


def reject_if_store_full(state: MutableState, request: Start | Fork) -> Reply | None:
    """Also rejects a request that may be a late copy of one that was rejected for that reason."""
    clock, reason = state.clock, state.context.store_full_reason
    if reason is not None:
        clock.record_full_store()
    elif request.tick is not None and request.tick <= clock.full_tick:
        reason = "the store was nearly full when the request was sent; retry it"
    return None if reason is None else reject_request(state, request, ErrorCode.STORE_FULL, reason)


def reject_over_limit(state: MutableState, request: Request, limit: int, label: str) -> Reply:
    message = f"workflow {state.workflow_id!r} has reached the limit of {limit:,} {label}"
    return reject_request(state, request, ErrorCode.OVER_LIMIT, message)
