"""Deletes a closed run, packs its history, or indexes a run."""

from perdure.coordinator.rules import replies
from perdure.coordinator.state import run_transitions
from perdure.coordinator.state.mutable_state import MutableState
from perdure.shared.protocol.requests import DeleteRun, ErrorCode, IndexRun, PackHistory, Reply
from perdure.shared.protocol.state import decode_run


def handle_delete(state: MutableState, sender: str, request: DeleteRun) -> Reply:
    is_latest = state.exists and request.run_id in (None, state.run.run_id)
    run = state.run if is_latest else state.context.past_runs.get(request.request_id)
    uncommitted_record = run_transitions.get_uncommitted_past_run(state, request.run_id or "")
    code = ErrorCode.OPEN
    if uncommitted_record:
        reason = "the start of the next run is not yet committed; retry later"
    elif run is None or uncommitted_record is None:
        code, reason = ErrorCode.NOT_FOUND, "it does not exist"
    elif is_latest and state.is_open:
        reason = "it is still open"
    elif is_latest and state.items:
        reason = f"{len(state.items)} pending items are not yet acknowledged; retry later"
    elif is_latest and run_transitions.has_uncommitted_events(state):
        reason = "its last events are not yet committed; retry later"
    else:
        run_transitions.delete_run(state, run, request.request_ids)
        return state.save_reply(Reply(request.request_id, run.run_id))
    label = f"run {request.run_id}" if request.run_id else "the latest run"
    message = f"cannot delete {label} of workflow {state.workflow_id!r}: {reason}"
    return replies.reject_request(state, request, code, message)


def handle_pack(state: MutableState, sender: str, request: PackHistory) -> Reply:
    if not state.context.runs_to_pack.maxlen:
        message = "this store does not pack histories"
        return replies.reject_request(state, request, ErrorCode.INVALID, message)
    state.context.runs_to_pack.appendleft((0, state.workflow_id, request.run_id))
    return Reply(request.request_id, request.run_id)


def handle_index(state: MutableState, sender: str, request: IndexRun) -> Reply:
    run = state.context.past_runs.get(request.request_id)
    if request.run_id == state.run.run_id:
        run = state.run
    elif (record := run_transitions.get_uncommitted_past_run(state, request.run_id)) != b"":
        run = decode_run(record) if record else None
    if run is not None:
        run_transitions.index_run(state, run)
    return Reply(request.request_id, request.run_id)
