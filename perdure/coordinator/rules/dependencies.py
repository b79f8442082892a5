"""Repeats the requests whose answers a workflow awaits, in case a shard has rolled back."""

from perdure.coordinator.rules import children, permits, run_permits
from perdure.coordinator.state.limiter_state import LimiterState
from perdure.coordinator.state.mutable_state import MutableState
from perdure.shared.protocol.state import ActivityState, AnyItem, OpenActivity, OpenChild, RunPermit


def is_dependency(item: AnyItem) -> bool:
    if type(item) is OpenActivity:
        return item.state is ActivityState.AWAITING_PERMIT
    if type(item) is RunPermit:
        return not (item.granted or item.due_ms)
    return type(item) is OpenChild


def check_dependencies(state: MutableState) -> None:
    if isinstance(state, LimiterState):
        state.request_permit_check()
    for item in list(filter(is_dependency, state.items.values())):
        if type(item) is OpenChild:
            children.subscribe_again(state, item)
        elif type(item) is OpenActivity:
            permits.send_acquire_request(state, item)
        elif type(item) is RunPermit:
            run_permits.request_permit(state, item)
