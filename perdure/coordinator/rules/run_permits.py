"""`limit=` on a start: the workflow dispatches no task until it holds a permit.

The permit spans continue-as-new, and is released when the workflow closes.
"""

from perdure.coordinator.rules import operator_actions, permits
from perdure.coordinator.state import run_transitions
from perdure.coordinator.state.mutable_state import MutableState
from perdure.shared.protocol.keys import RUN_LIMIT_PREFIX
from perdure.shared.protocol.requests import AcquirePermit, GrantPermit, Reply
from perdure.shared.protocol.state import RunPermit


def add_permit(state: MutableState) -> None:
    """Call before the new run has a task. A delayed start holds no permit until its delay ends."""
    spec, context = state.run.workflow, state.context
    if spec.limit is not None:
        due_ms = context.now_ms + spec.delay_ms + 1 if spec.delay_ms else 0
        permit = RunPermit(
            state.allocate_key(), due_ms, context.runtime.generate_nonce(), spec.limit
        )
        state.add_item(permit)
        if not due_ms:
            request_permit(state, permit)


def request_permit(state: MutableState, permit: RunPermit) -> None:
    state.set_deadline(permit, 0)
    request_id, limiter_id = (
        state.context.runtime.generate_id(),
        RUN_LIMIT_PREFIX + permit.limit.key,
    )
    fields = permit.permit_id, permit.key, permit.limit, state.run.workflow.priority
    state.enqueue_request(AcquirePermit(request_id, limiter_id, *fields))


def handle_grant(state: MutableState, sender: str, request: GrantPermit) -> Reply:
    permit = state.get_run_permit()
    if permit is None or permit.permit_id != request.permit_id:
        return permits.handle_grant(state, sender, request)
    if not permit.granted:
        run_transitions.grant_permit(state, permit)
        operator_actions.submit_waiting_tasks(state)
    if permit.limit.rate is not None:  # also for a repeated grant, in case the limiter rolled back
        has_ended = permit.limit.concurrency is None
        permits.release_permit(state, sender, permit.permit_id, True, has_ended)
    return Reply(request.request_id)


def release_permit(state: MutableState, permit: RunPermit) -> None:
    state.remove_item(permit)
    limiter_id = RUN_LIMIT_PREFIX + permit.limit.key
    permits.release_permit(state, limiter_id, permit.permit_id, has_started=permit.granted)
