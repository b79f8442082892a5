from perdure.shared.protocol.decisions import AcceptUpdate, CompleteUpdate
from perdure.shared.protocol.messages import DecisionTaskResult
from perdure.shared.protocol.requests import ErrorCode, Terminate, Update
from perdure.shared.protocol.value_types import Outcome, Status
from tests.unit.coordinator.rules.builder import FAILURE, start_idle_run, start_run

UPDATE, ACCEPT = Update("update", "w", "add", "[1]"), AcceptUpdate("update", "add", "[1]")


def test_an_accepted_update_writes_its_task_and_replies_on_completion():
    builder = start_idle_run()
    assert builder.apply(UPDATE).events == []
    effects = builder.apply_decisions(ACCEPT, CompleteUpdate("update", "2"))
    assert effects.event_types[:2] == ["DecisionTaskScheduled", "DecisionTaskStarted"]
    assert effects.reply.outcome == Outcome(Status.COMPLETED, "2")
    assert builder.apply(UPDATE).reply == effects.reply


def test_a_rejected_update_adds_no_events_and_its_duplicate_is_rejected_too():
    builder = start_idle_run()
    builder.apply(UPDATE)
    task = builder.dispatch_decision_task()
    assert (task.updates, task.speculative) == ((UPDATE,), True)
    effects = builder.apply(DecisionTaskResult(task.task_token, [], {"update": FAILURE}))
    assert (effects.events, effects.reply.error_code) == ([], ErrorCode.REJECTED)
    assert builder.apply(UPDATE).reply == effects.reply


def test_a_duplicate_of_an_accepted_update_is_not_dispatched_again():
    builder = start_idle_run()
    builder.apply(UPDATE)
    builder.apply_decisions(ACCEPT)
    builder.reload_state()
    assert builder.apply(UPDATE).enqueued_tasks == []


def test_a_failure_with_an_update_rejects_the_update_and_retries_the_task_without_it():
    builder = start_run()
    builder.apply(UPDATE)
    assert builder.fail_decision_task().reply.error_code is ErrorCode.STUCK
    assert (builder.state.run.status, builder.dispatch_decision_task().updates) == ("running", ())


def test_closing_rejects_both_accepted_and_waiting_updates():
    builder = start_idle_run()
    builder.apply(UPDATE)
    builder.apply_decisions(ACCEPT)
    effects = builder.apply(Update("second", "w", "add"), Terminate("terminate", "w"))
    assert [(reply.request_id, reply.error_code) for reply in effects.messages[:2]] == [
        ("update", ErrorCode.CLOSED),
        ("second", ErrorCode.CLOSED),
    ]


def test_an_swf_run_rejects_updates():
    assert start_run(domain="shop").apply(UPDATE).reply.error_code is ErrorCode.INVALID
