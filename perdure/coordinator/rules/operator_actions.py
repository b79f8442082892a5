"""Pause, resume and retry-now.

A paused run dispatches no decision task and no attempt. Dispatched attempts finish, signals are
recorded, and timers and timeouts keep their deadlines.
"""

from perdure.coordinator.rules import (
    activities,
    crash_attribution,
    decision_scheduling,
    queries,
    replies,
)
from perdure.coordinator.state import run_transitions
from perdure.coordinator.state.mutable_state import MutableState
from perdure.shared.protocol.events import WorkflowExecutionPaused, WorkflowExecutionResumed
from perdure.shared.protocol.requests import ErrorCode, Pause, Reply, Resume, RetryNow
from perdure.shared.protocol.state import OpenActivity, PendingTask
from perdure.shared.protocol.value_types import Status


def handle_pause(state: MutableState, sender: str, request: Pause) -> Reply:
    rejection = replies.reject_unless_open(state, request, request.run_id)
    if rejection := rejection or replies.reject_if_unsupported(state, request, "pausing"):
        return rejection
    if state.run.status is Status.PAUSED:
        return replies.accept_request(state, request, is_no_op=True)
    state.add_event(WorkflowExecutionPaused, request.actor)
    run_transitions.set_status(state, Status.PAUSED)
    for task in _list_waiting_tasks(state):
        if type(task) is OpenActivity:
            activities.suspend_attempt(state, task)
        else:
            state.withdraw_task(task)
    queries.dispatch_ready_queries(state)
    return replies.accept_request(state, request)


def handle_resume(state: MutableState, sender: str, request: Resume) -> Reply:
    if rejection := replies.reject_unless_open(state, request, request.run_id):
        return rejection
    if state.run.status is not Status.PAUSED:
        return replies.accept_request(state, request, is_no_op=True)
    state.add_event(WorkflowExecutionResumed, request.actor)
    is_failing = state.decision_task is not None and state.decision_task.failure_count
    run_transitions.set_status(state, Status.STUCK if is_failing else Status.RUNNING)
    submit_waiting_tasks(state)
    return replies.accept_request(state, request)


def submit_waiting_tasks(state: MutableState) -> None:
    for task in _list_waiting_tasks(state):
        if type(task) is OpenActivity:
            activities.schedule_attempt(state, task)
        else:
            state.enqueue_task(task)


def handle_retry_now(state: MutableState, sender: str, request: RetryNow) -> Reply:
    if rejection := replies.reject_unless_open(state, request, request.run_id):
        # A deploy retries a run too, so it may complete before an operator's request arrives.
        has_recovered = (
            rejection.error_code is ErrorCode.CLOSED and state.run.status is Status.COMPLETED
        )
        return replies.accept_request(state, request, is_no_op=True) if has_recovered else rejection
    if request.activity_id is None:
        tasks = [item for item in state.items.values() if isinstance(item, PendingTask)]
    elif selected_task := state.find_item(OpenActivity, request.activity_id):
        tasks = [selected_task]
    else:
        message = f"workflow {state.workflow_id!r} has no open activity {request.activity_id!r}"
        return replies.reject_request(state, request, ErrorCode.INVALID, message)
    tasks = [task for task in tasks if task.is_in_backoff]
    if tasks and request.actor is not None:
        state.add_event(WorkflowExecutionResumed, request.actor, "RETRY_NOW")
    for task in tasks:
        if type(task) is OpenActivity:
            activities.schedule_attempt(state, task)
        else:
            decision_scheduling.cancel_delay(state)
    return replies.accept_request(state, request, is_no_op=not tasks)


def retry_on_new_decider(state: MutableState) -> None:
    task = state.decision_task
    # A task that crashes deciders is excluded, or each restart would cause the next.
    if task is not None and task.is_in_backoff and not crash_attribution.crashes_deciders(state):
        decision_scheduling.cancel_delay(state)


def _list_waiting_tasks(state: MutableState) -> list[PendingTask]:
    """Returns the tasks that are neither dispatched nor delayed."""
    tasks = (item for item in state.items.values() if isinstance(item, PendingTask))
    return [task for task in tasks if not (task.nonce or task.not_before_ms)]
