import pytest

from perdure.coordinator.state import activity_transitions
from perdure.coordinator.state.activity_transitions import TRANSITIONS, InvalidTransitionError
from perdure.shared.protocol.state import ActivityState
from tests.unit.coordinator.rules.builder import start_run

ARGUMENTS = {
    "begin_delay": [100],
    "dispatch_attempt": ["worker", "worker name", False],
    "start_attempt": [0],
    "defer_attempt": [None],
    "abandon_attempt": [None],
    "begin_next_attempt": [None],
}
# The transitions that lead from QUEUED to each state.
PATHS = {
    ActivityState.READY: ["suspend_attempt"],
    ActivityState.DELAYED: ["suspend_attempt", "begin_delay"],
    ActivityState.AWAITING_PERMIT: ["suspend_attempt", "await_permit"],
    ActivityState.QUEUED: [],
    ActivityState.DISPATCHED: ["dispatch_attempt"],
    ActivityState.STARTED: ["dispatch_attempt", "start_attempt"],
    ActivityState.DEFERRED: ["dispatch_attempt", "start_attempt", "defer_attempt"],
}


@pytest.mark.parametrize("source", ActivityState)
@pytest.mark.parametrize("transition", TRANSITIONS)
def test_a_transition_reaches_the_state_in_the_table_or_is_rejected(transition, source):
    builder = start_run()
    task = builder.schedule_activity()

    def apply_transition(name):
        getattr(activity_transitions, name)(builder.state, task, *ARGUMENTS.get(name, ()))
        builder.commit()

    for name in PATHS[source]:
        apply_transition(name)
    assert task.state is source
    sources, target = TRANSITIONS[transition]
    if source in sources:
        apply_transition(transition)
        assert task.state is target
    else:
        with pytest.raises(InvalidTransitionError, match=f"{transition} requires .* is {source}"):
            apply_transition(transition)
