"""The limiter of one `Limit` key, which grants permits to the activities of all runs.

A rate token is taken at the grant and returned one period after the attempt is known to have
started. No period therefore has more starts than the rate, however late a task reaches a worker.
"""

from perdure.coordinator.state.limiter_state import LimiterState
from perdure.coordinator.state.mutable_state import MutableState
from perdure.shared.protocol.requests import AcquirePermit, GrantPermit, ReleasePermit, Reply
from perdure.shared.protocol.state import Permit


def handle_acquire(state: MutableState, sender: str, request: AcquirePermit) -> Reply:
    permit_id, task_key, limit = request.permit_id, request.task_key, request.limit
    if permit := state.find_item(Permit, permit_id):
        if permit.granted:  # the run's shard may have lost the grant
            _send_grant(state, permit)
    elif isinstance(state, LimiterState):
        key = state.allocate_key()
        state.add_item(Permit(key, 0, permit_id, sender, task_key, limit, request.priority))
    return Reply(request.request_id)


def handle_release(state: MutableState, sender: str, request: ReleasePermit) -> Reply:
    permit = state.find_item(Permit, request.permit_id)
    if isinstance(state, LimiterState) and permit is not None and not permit.attempt_ended:
        due_ms = permit.due_ms
        if request.attempt_started and not permit.attempt_started and permit.limit.rate is not None:
            due_ms = state.context.now_ms + permit.limit.per_ms + 1
        if permit.granted:
            state.update_permit(permit, request.attempt_started, request.attempt_ended, due_ms)
        else:
            state.remove_waiting_permit(permit)
    return Reply(request.request_id)


def return_rate_token(state: LimiterState, permit: Permit) -> None:
    state.update_permit(permit, permit.attempt_started, permit.attempt_ended, due_ms=0)


def grant_permits(state: LimiterState) -> None:
    """Runs after all of a batch's inputs, so that its requests are granted in priority order."""
    for held_permit in state.take_permits_to_check():
        _send_grant(state, held_permit)  # a run releases a permit that it does not know
    while permit := state.find_next_waiting_permit():
        limit = permit.limit
        if limit.concurrency is not None and state.running_count >= limit.concurrency:
            return
        if limit.rate is not None and state.rate_token_count >= limit.rate:
            return
        state.grant_permit(permit)
        _send_grant(state, permit)


def _send_grant(state: MutableState, permit: Permit) -> None:
    request_id = state.context.runtime.generate_id()
    grant = GrantPermit(request_id, permit.workflow_id, permit.permit_id, permit.task_key)
    state.enqueue_request(grant)
