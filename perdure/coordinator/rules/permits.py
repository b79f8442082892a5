"""A run's side of a `Limit`: each attempt requests a permit from the limiter, and releases it."""

from perdure.coordinator.state import activity_transitions
from perdure.coordinator.state.mutable_state import MutableState
from perdure.shared.protocol.keys import LIMIT_PREFIX
from perdure.shared.protocol.requests import AcquirePermit, GrantPermit, ReleasePermit, Reply
from perdure.shared.protocol.state import AbandonedAttempt, OpenActivity


def get_limiter_id(task: OpenActivity) -> str | None:
    limit = task.scheduled_event.activity.limit
    return None if limit is None else LIMIT_PREFIX + limit.key


def request_permit(state: MutableState, task: OpenActivity) -> None:
    activity_transitions.await_permit(state, task)
    send_acquire_request(state, task)


def send_acquire_request(state: MutableState, task: OpenActivity) -> None:
    limit = task.scheduled_event.activity.limit
    assert limit is not None
    request_id, limiter_id = state.context.runtime.generate_id(), LIMIT_PREFIX + limit.key
    priority = state.get_priority(task)
    request = AcquirePermit(request_id, limiter_id, task.permit_id, task.key, limit, priority)
    state.enqueue_request(request)


def handle_grant(state: MutableState, sender: str, request: GrantPermit) -> Reply:
    task = state.items.get(request.task_key)
    if type(task) is OpenActivity and task.permit_id == request.permit_id:
        if not task.permit_granted:
            activity_transitions.grant_permit(state, task)
            activity_transitions.enqueue_attempt(state, task)
    elif state.find_item(AbandonedAttempt, request.permit_id) is None:
        # A late duplicate of an `AcquirePermit` can be granted a permit that no attempt needs.
        release_permit(state, sender, request.permit_id, has_started=False)
    return Reply(request.request_id)


def report_attempt_start(state: MutableState, task: OpenActivity) -> None:
    limit = task.scheduled_event.activity.limit
    if task.permit_id and limit is not None and limit.rate is not None:
        release_permit(state, LIMIT_PREFIX + limit.key, task.permit_id, True, has_ended=False)


def release_task_permit(state: MutableState, task: OpenActivity) -> None:
    """A dispatched attempt may have started, so it counts against the rate."""
    if task.permit_id and (limiter_id := get_limiter_id(task)):
        release_permit(state, limiter_id, task.permit_id, has_started=bool(task.nonce))


def release_permit(
    state: MutableState, limiter_id: str, permit_id: int, has_started: bool, has_ended: bool = True
) -> None:
    request_id = state.context.runtime.generate_id()
    state.enqueue_request(ReleasePermit(request_id, limiter_id, permit_id, has_started, has_ended))
