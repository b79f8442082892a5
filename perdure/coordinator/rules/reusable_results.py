"""Results that a retried run's source had after the failed step, which the retry reuses."""

from hashlib import sha256

from perdure.coordinator.state.mutable_state import MutableState
from perdure.shared.payloads.comparison import remove_passed_checks
from perdure.shared.protocol import events
from perdure.shared.protocol.value_types import ActivitySpec, Payload, RunSpec

# Part of the stored hash of a call, so these strings do not follow a rename of the classes.
STORED_SPEC_NAMES = {ActivitySpec: "ActivitySpec", RunSpec: "RunSpec"}


def hash_call(spec: ActivitySpec | RunSpec, input: Payload | None) -> str:
    input = input and remove_passed_checks(input)
    description = repr((STORED_SPEC_NAMES[type(spec)], spec.name, spec.version, input))
    return sha256(description.encode()).hexdigest()


def build_child_id_key(workflow_id: str) -> str:
    """Returns the key which records that the retry may reuse this id of a source run's child."""
    return f"id:{workflow_id}"


def collect_results(
    state: MutableState, later_events: list[events.AnyEvent], input_digests: dict[int, str]
) -> None:
    """Stores the results of the calls that both began and completed within `later_events`."""
    call_hashes: dict[int, str] = {}  # by event id
    for event in later_events:
        match event:
            case events.ActivityTaskScheduled():
                call_hashes[event.id] = hash_call(
                    event.activity, input_digests.get(event.id, event.input)
                )
            case events.StartChildWorkflowExecutionInitiated():
                call_hashes[event.id] = hash_call(
                    event.workflow, input_digests.get(event.id, event.input)
                )
            case events.ChildWorkflowExecutionStarted() if event.initiated_event_id in call_hashes:
                state.add_reusable_result(build_child_id_key(event.execution.workflow_id), event)
            case (
                events.ActivityTaskCompleted(scheduled_event_id=event_id)
                | events.ChildWorkflowExecutionCompleted(initiated_event_id=event_id)
            ) if event_id in call_hashes:
                state.add_reusable_result(call_hashes[event_id], event)
