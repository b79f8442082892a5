from perdure.shared.protocol.messages import AttemptResult
from perdure.shared.protocol.requests import Cancel
from perdure.shared.protocol.state import OpenActivity
from perdure.shared.protocol.value_types import ActivitySpec, Outcome, Status
from tests.unit.coordinator.rules.builder import start_run


def dispatch_task():
    builder = start_run(activity=ActivitySpec("send"))
    assert builder.state.decision_task is None
    return builder, builder.dispatch_activity(builder.state.find_item(OpenActivity, "1"))


def test_the_result_closes_the_run_in_the_same_batch():
    builder, task_token = dispatch_task()
    builder.reload_state()
    builder.apply(AttemptResult(task_token, "completed", 0, "7"))
    assert (builder.state.outcome, builder.state.items) == (Outcome(Status.COMPLETED, "7"), {})


def test_a_cancel_waits_until_the_attempt_has_stopped():
    builder, task_token = dispatch_task()
    builder.apply(Cancel("cancel", "w"))
    assert builder.state.is_open
    builder.apply(AttemptResult(task_token, "cancelled", 0))
    assert builder.state.run.status is Status.CANCELLED
