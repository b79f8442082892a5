import pytest

from tests.integration.swf.support import (
    COMPLETE,
    DECISION_LIST,
    WORKFLOW_TYPE,
    build_decision,
    catch_fault,
    get_attributes,
    get_last_attributes,
    list_event_types,
    schedule_activity,
)

MARKER = build_decision("RecordMarker", markerName="m")
TIMER = build_decision("StartTimer", timerId="t", startToFireTimeout="600")
CLOSE_DECISION_TYPES = [
    "CompleteWorkflowExecution",
    "FailWorkflowExecution",
    "CancelWorkflowExecution",
    "ContinueAsNewWorkflowExecution",
]


@pytest.mark.parametrize(
    "batch",
    [
        [MARKER, COMPLETE, MARKER],
        [MARKER, {"decisionType": "StartTimer"}],
        [MARKER, {"decisionType": "UnknownDecision"}],
        [MARKER, build_decision("StartTimer", timerId="t", startToFireTimeout="soon")],
        [MARKER, schedule_activity(taskPriority=str(2**31))],
        [MARKER, schedule_activity(input="x" * 32_769)],
    ],
    ids=["close", "attributes", "type", "duration", "priority", "size"],
)
def test_a_malformed_batch_changes_nothing_and_leaves_the_token_valid(swf, batch):
    execution = swf.start()
    task = swf.poll_decision_task()
    assert catch_fault(swf.complete_decision_task, task, *batch)[0] == "ValidationException"
    assert swf.get_history(execution) == task["events"]
    swf.complete_decision_task(task, COMPLETE)
    assert swf.get_execution_info(execution)["closeStatus"] == "COMPLETED"


@pytest.mark.parametrize("decision_type", CLOSE_DECISION_TYPES)
def test_a_close_decision_fails_if_an_event_is_unhandled(swf, decision_type):
    execution = swf.start()
    task = swf.poll_decision_task()
    swf.signal_workflow_execution(workflowId="w", signalName="late")
    swf.complete_decision_task(task, MARKER, {"decisionType": decision_type})
    events = swf.run_decision_task({"decisionType": decision_type})
    assert list_event_types(events)[3:] == [
        "WorkflowExecutionSignaled",
        "DecisionTaskScheduled",
        "DecisionTaskCompleted",
        "MarkerRecorded",
        f"{decision_type}Failed",
        "DecisionTaskStarted",
    ]
    assert get_last_attributes(events, f"{decision_type}Failed")["cause"] == "UNHANDLED_DECISION"
    assert swf.get_execution_info(execution)["executionStatus"] == "CLOSED"


def test_decisions_that_cannot_be_applied_become_events(swf):
    swf.start()
    swf.run_decision_task(
        TIMER,
        TIMER,
        build_decision("CancelTimer", timerId="absent"),
        build_decision("RequestCancelActivityTask", activityId="absent"),
        build_decision("ScheduleLambdaFunction", id="call", name="resize"),
        build_decision("ContinueAsNewWorkflowExecution", workflowTypeVersion="absent"),
    )
    events = swf.run_decision_task(COMPLETE)
    assert [(event["eventType"], get_attributes(event)["cause"]) for event in events[5:10]] == [
        ("StartTimerFailed", "TIMER_ID_ALREADY_IN_USE"),
        ("CancelTimerFailed", "TIMER_ID_UNKNOWN"),
        ("RequestCancelActivityTaskFailed", "ACTIVITY_ID_UNKNOWN"),
        ("ScheduleLambdaFunctionFailed", "LAMBDA_SERVICE_NOT_AVAILABLE_IN_REGION"),
        ("ContinueAsNewWorkflowExecutionFailed", "WORKFLOW_TYPE_DOES_NOT_EXIST"),
    ]
    assert get_last_attributes(events, "ScheduleLambdaFunctionFailed")["id"] == "call"


def test_a_decision_task_times_out_and_is_scheduled_again(swf):
    execution = swf.start(taskStartToCloseTimeout="1")
    expired_task = swf.poll_decision_task()
    assert swf.wait_for_event(execution, "DecisionTaskTimedOut") == {
        "timeoutType": "START_TO_CLOSE",
        "scheduledEventId": 2,
        "startedEventId": 3,
    }
    fault = catch_fault(swf.complete_decision_task, expired_task, COMPLETE)
    assert fault[0] == "UnknownResourceFault"
    next_task = swf.poll_decision_task()
    assert (next_task["startedEventId"], next_task["previousStartedEventId"]) == (6, 0)


def test_a_decision_task_has_pages_that_later_events_do_not_change(swf):
    execution = swf.start()
    swf.run_decision_task(*[MARKER] * 7)
    swf.signal_workflow_execution(**execution, signalName="go")
    parameters = {"reverseOrder": True, "maximumPageSize": 5, "startAtPreviousStartedEvent": True}
    pages = [swf.poll_decision_task(**parameters)]
    swf.signal_workflow_execution(**execution, signalName="meanwhile")
    while token := pages[-1].get("nextPageToken"):
        pages.append(swf.poll_decision_task(**parameters, nextPageToken=token))
    assert [[event["eventId"] for event in page["events"]] for page in pages] == [
        [14, 13, 12, 11, 10],
        [9, 8, 7, 6, 5],
        [4, 3],
    ]
    assert len({(page["taskToken"], page["previousStartedEventId"]) for page in pages}) == 1


def test_decision_tasks_are_dispatched_by_priority(swf):
    for priority in "1", "3", "2":
        swf.start(priority, taskPriority=priority)
    assert swf.count_pending_decision_tasks(taskList=DECISION_LIST)["count"] == 3
    assert [swf.poll_decision_task()["workflowExecution"]["workflowId"] for _ in "123"] == list(
        "321"
    )


def test_a_decider_moves_its_run_to_another_task_list(swf):
    execution = swf.start()
    swf.run_decision_task(taskList={"name": "sticky"})
    for _ in range(2):
        swf.signal_workflow_execution(**execution, signalName="go")
        events = swf.run_decision_task(task_list="sticky")
        attributes = get_last_attributes(events, "DecisionTaskScheduled")
        assert attributes["taskList"] == {"name": "sticky"}
    assert get_attributes(events[3])["taskList"] == {"name": "sticky"}


@pytest.mark.parametrize("timeout", ["SCHEDULE_TO_START", "START_TO_CLOSE"])
def test_a_temporary_task_list_is_reset_by_a_timeout(swf, timeout):
    execution = swf.start(taskStartToCloseTimeout="2")
    seconds = "0" if timeout == "SCHEDULE_TO_START" else "600"
    swf.run_decision_task(taskList={"name": "sticky"}, taskListScheduleToStartTimeout=seconds)
    swf.signal_workflow_execution(**execution, signalName="go")
    if timeout == "START_TO_CLOSE":
        events = swf.poll_decision_task("sticky")["events"]
        attributes = get_last_attributes(events, "DecisionTaskScheduled")
        assert attributes["scheduleToStartTimeout"] == "600"
    events = swf.run_decision_task(COMPLETE)
    assert get_last_attributes(events, "DecisionTaskTimedOut")["timeoutType"] == timeout
    assert get_last_attributes(events, "DecisionTaskScheduled")["taskList"] == DECISION_LIST


def test_continue_as_new_uses_the_defaults_of_the_new_version(swf):
    swf.register_workflow_type(
        name="flow",
        version="2",
        defaultTaskList={"name": "second"},
        defaultTaskStartToCloseTimeout="30",
        defaultExecutionStartToCloseTimeout="60",
        defaultChildPolicy="ABANDON",
    )
    first = swf.start(tagList=["old"])
    swf.run_decision_task(
        schedule_activity(),
        build_decision("ContinueAsNewWorkflowExecution", input="next", workflowTypeVersion="2"),
    )
    task = swf.poll_decision_task("second")
    assert get_attributes(task["events"][0]) == {
        "input": "next",
        "continuedExecutionRunId": first["runId"],
        "workflowType": {**WORKFLOW_TYPE, "version": "2"},
        "taskList": {"name": "second"},
        "taskStartToCloseTimeout": "30",
        "executionStartToCloseTimeout": "60",
        "childPolicy": "ABANDON",
        "parentInitiatedEventId": 0,
    }
    continued = get_last_attributes(swf.get_history(first), "WorkflowExecutionContinuedAsNew")
    assert continued["newExecutionRunId"] == task["workflowExecution"]["runId"]
    assert swf.get_execution_info(first)["closeStatus"] == "CONTINUED_AS_NEW"
    fault = catch_fault(swf.signal_workflow_execution, **first, signalName="s")
    assert fault[0] == "UnknownResourceFault"
