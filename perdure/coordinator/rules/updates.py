"""Updates. Each waits in memory, and is first written to history when a decision accepts it."""

from msgspec.structs import replace

from perdure.coordinator.rules import decision_scheduling, message_ids, replies, signals, waiters
from perdure.coordinator.state.mutable_state import MutableState
from perdure.shared.protocol import limits
from perdure.shared.protocol.decisions import AcceptUpdate, CompleteUpdate
from perdure.shared.protocol.events import WorkflowUpdateAccepted, WorkflowUpdateCompleted
from perdure.shared.protocol.requests import (
    RETAINED_UPDATE_PREFIX,
    AwaitUpdate,
    ErrorCode,
    Reply,
    Update,
)
from perdure.shared.protocol.state import OpenUpdate, QueuedUpdate
from perdure.shared.protocol.value_types import FailureInfo, Outcome, Status

MAX_BATCH_BYTES = 8 * 1024 * 1024


def handle_update(state: MutableState, sender: str, update: Update) -> Reply | None:
    request_id = update.request_id
    if state.find_item(OpenUpdate, request_id) is not None:
        if not update.wait:
            return Reply(request_id, state.run.run_id)
    elif request_id not in state.updates:
        if reply := message_ids.reply_if_duplicate(state, update) or validate_update(state, update):
            return reply
        state.updates[request_id] = update
        decision_scheduling.schedule_speculative_task(state)
    waiters.add_waiter(state, sender, update, request_id)
    return None


def store_update(state: MutableState, update: Update) -> None:
    """Queues an update whose sender does not resend it."""
    state.add_item(QueuedUpdate(state.allocate_key(), 0, update))
    decision_scheduling.schedule_speculative_task(state)


def handle_await(state: MutableState, sender: str, request: AwaitUpdate) -> Reply | None:
    update_id = request.update_id
    if update_id in state.updates or state.find_item(OpenUpdate, update_id):
        if state.run.status is Status.STUCK and state.decision_task is not None:
            return replace(replies.reject_as_stuck(state, request.request_id), may_have_effect=True)
        waiters.add_waiter(state, sender, request, update_id)
        return None
    if record := state.get_saved_reply(update_id):
        return replace(record, request_id=request.request_id, saved_tick=None)
    message = f"its result has expired, or was deleted with its run of {state.workflow_id!r}"
    rejection = replies.reject_request(state, request, ErrorCode.NOT_FOUND, message)
    return replace(rejection, may_have_effect=True)


def select_batch(state: MutableState) -> tuple[Update, ...]:
    """Selects one update per message id. The next is dispatched only if that one is rejected."""
    batch: dict[str | tuple[str], Update] = {}
    size_bytes = 0
    for update in state.updates.values():
        key = (update.message_id.id,) if update.message_id else update.request_id
        if batch.setdefault(key, update) is update:
            size_bytes += len(update.input or "")
        if size_bytes > MAX_BATCH_BYTES:
            break
    return tuple(batch.values())


def accept_update(state: MutableState, decision: AcceptUpdate, completed_event_id: int) -> None:
    update_id, name = decision.update_id, decision.name
    update = _dequeue_update(state, update_id)
    fields = update_id, name, decision.input, decision.context, update.actor if update else None
    event = state.add_event(WorkflowUpdateAccepted, completed_event_id, *fields)
    state.add_item(OpenUpdate(event.id, 0, update_id, name))
    if update is None:
        return
    if not update.wait:
        waiters.reply_to_waiter(state, Reply(update_id, state.run.run_id))
    if update.message_id is not None:
        message_ids.record_message(state, update)
        for other in list(state.updates.values()):
            is_duplicate = other.message_id and other.message_id.id == update.message_id.id
            if is_duplicate and (reply := message_ids.reply_if_duplicate(state, other)):
                _dequeue_update(state, other.request_id)
                _send_final_reply(state, reply)


def complete_update(state: MutableState, decision: CompleteUpdate, completed_event_id: int) -> None:
    update_id, result, failure = decision.update_id, decision.result, decision.failure
    state.add_event(WorkflowUpdateCompleted, completed_event_id, update_id, result, failure)
    if update := state.find_item(OpenUpdate, update_id):
        state.remove_item(update)
    outcome = Outcome(Status.FAILED if failure else Status.COMPLETED, result, failure)
    _send_final_reply(state, Reply(update_id, state.run.run_id, outcome))


def reject_update(
    state: MutableState,
    update_id: str,
    code: ErrorCode,
    failure: FailureInfo,
    is_accepted: bool = False,
) -> None:
    """Saves the rejection, so that a late duplicate of the request cannot be accepted."""
    _dequeue_update(state, update_id)
    reply = Reply(update_id, state.run.run_id, None, code, failure, may_have_effect=is_accepted)
    _send_final_reply(state, reply)


def abandon_update(state: MutableState, update_id: str, is_accepted: bool) -> None:
    stage = "the update's handler finished" if is_accepted else "it received the update"
    message = f"the run of workflow {state.workflow_id!r} ended before {stage}"
    reject_update(state, update_id, ErrorCode.CLOSED, FailureInfo("closed", message), is_accepted)


def _dequeue_update(state: MutableState, update_id: str) -> Update | None:
    if item := state.find_item(QueuedUpdate, update_id):
        state.remove_item(item)
    return state.updates.pop(update_id, None)


def _send_final_reply(state: MutableState, reply: Reply) -> None:
    if reply.request_id.startswith(RETAINED_UPDATE_PREFIX):
        waiters.notify_update_waiters(state, message_ids.retain_reply(state, reply))
    else:
        waiters.reply_to_waiter(state, state.save_reply(reply))


def validate_update(state: MutableState, update: Update) -> Reply | None:
    rejection = replies.reject_unless_open(state, update, update.run_id)
    rejection = rejection or replies.reject_if_task(state, update, "updates")
    if rejection := rejection or replies.reject_if_unsupported(state, update, "updates"):
        return rejection
    if state.run.status is Status.STUCK and state.decision_task is not None:
        return replies.reject_as_stuck(state, update.request_id)
    if len(state.updates) >= (limit := limits.MAX_PENDING_UPDATES):
        return replies.reject_over_limit(state, update, limit, "pending updates")
    return signals.reject_if_full(state, update)
