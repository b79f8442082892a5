import pytest
from msgspec.structs import replace

from perdure.shared.protocol import decisions
from perdure.shared.protocol.messages import AttemptResult
from perdure.shared.protocol.requests import ErrorCode, Signal, SubscribeToCompletion, Terminate
from perdure.shared.protocol.state import OpenActivity, OpenChild, OpenTimer
from perdure.shared.protocol.value_types import ActivitySpec, RunSpec
from tests.unit.coordinator.rules.builder import StateBuilder, build_start, prefetch_fork, start_run

TERMINATE = Terminate("terminate", "w")


def test_a_fork_copies_a_prefix_once_and_reopens_its_pending_operations():
    source, fork = start_run(), StateBuilder("copy")
    [child_start] = source.apply_decisions(
        decisions.ScheduleActivityTask("a", ActivitySpec("send")),
        decisions.StartTimer("t", 100),
        decisions.StartChildWorkflowExecution("child", RunSpec("ship")),
    ).requests
    request = prefetch_fork(source, "copy", len(source.history))
    effects = fork.apply(request, request)
    assert effects.events[:-2] == source.history
    assert effects.event_types[-2:] == ["WorkflowExecutionForked", "DecisionTaskScheduled"]
    assert effects.messages[0] == effects.messages[1]
    assert fork.state.find_item(OpenActivity, "a").scheduling_run_id == source.state.run.run_id
    assert fork.state.find_item(OpenTimer, "t") == source.state.find_item(OpenTimer, "t")
    assert fork.state.find_item(OpenChild, "child").close_policy == "abandon"
    assert effects.requests[0].request_id == child_start.request_id
    assert type(effects.requests[1]) is SubscribeToCompletion


def test_a_fork_discards_a_decision_task_that_was_started_at_the_boundary():
    source = start_run()
    source.apply_decisions(decisions.RecordMarker("a"), decisions.RecordMarker("b"))
    effects = StateBuilder("copy").apply(prefetch_fork(source, "copy", 5))
    assert effects.event_types[2:4] == ["DecisionTaskStarted", "DecisionTaskDiscarded"]


def test_a_retry_keeps_the_start_request_and_later_signals_and_results():
    builder = start_run()
    task_token = builder.dispatch_activity(builder.schedule_activity())
    boundary = len(builder.history)
    builder.apply(Signal("signal", "w", "go"), AttemptResult(task_token, "completed", 0), TERMINATE)
    new_events = builder.apply(prefetch_fork(builder, "w", boundary)).event_types[boundary:]
    assert new_events[-2:] == ["ActivityTaskCompleted", "WorkflowExecutionSignaled"]
    assert (builder.state.run.start_request_id, builder.state.header.past_run_count) == ("start", 1)


def test_a_retry_is_rejected_if_its_source_changed_after_the_prefetch():
    builder = start_run()
    read_while_open = prefetch_fork(builder, "w", 2)
    builder.apply(TERMINATE)
    assert builder.apply(read_while_open).reply.error_code is ErrorCode.OPEN

    request = prefetch_fork(builder, "w", 2)
    request.request_id = "second fork"
    deleted = StateBuilder()
    assert deleted.apply(request).reply.error_code is ErrorCode.NOT_FOUND
    builder.apply(build_start("rerun", if_exists="rerun"), Terminate("second terminate", "w"))
    assert builder.apply(request).reply.error_code is ErrorCode.ALREADY_STARTED


def test_a_duplicate_gets_the_first_reply_after_its_source_is_deleted():
    fork, request = StateBuilder("copy"), prefetch_fork(start_run(), "copy", 2)
    without_source = replace(request, source_run=None, history=[])
    assert fork.apply(without_source).reply.error_code is ErrorCode.NOT_FOUND
    assert fork.apply(request).reply == fork.apply(without_source).reply


@pytest.mark.parametrize(
    ("domain", "store_full_reason", "error_code"),
    [("shop", None, ErrorCode.INVALID), (None, "full", ErrorCode.STORE_FULL)],
)
def test_an_swf_source_or_a_full_store_rejects_a_fork(domain, store_full_reason, error_code):
    fork = StateBuilder("copy")
    fork.context.store_full_reason = store_full_reason
    request = prefetch_fork(start_run(domain=domain), "copy", 2)
    assert fork.apply(request).reply.error_code is error_code
