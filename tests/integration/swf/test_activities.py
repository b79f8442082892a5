import pytest

from tests.integration.swf.support import (
    ACTIVITY_LIST,
    ACTIVITY_TYPE,
    COMPLETE,
    build_decision,
    catch_fault,
    get_attributes,
    get_last_attributes,
    list_event_types,
    schedule_activity,
)

CANCEL = build_decision("RequestCancelActivityTask", activityId="a")


def start_activity(swf, **fields):
    execution = swf.start()
    swf.run_decision_task(schedule_activity(**fields))
    return execution, swf.poll_activity_task()["taskToken"]


def test_a_task_uses_its_type_defaults_and_accepts_any_text(swf):
    text = 'not JSON: "\0 ☃ 𝄞'
    execution = swf.start()
    swf.run_decision_task(
        schedule_activity(input=text, control="note", startToCloseTimeout="90", taskPriority="7")
    )
    assert get_last_attributes(swf.get_history(execution), "ActivityTaskScheduled") == {
        "activityId": "a",
        "activityType": ACTIVITY_TYPE,
        "input": text,
        "control": "note",
        "taskList": ACTIVITY_LIST,
        "taskPriority": "7",
        "startToCloseTimeout": "90",
        "scheduleToCloseTimeout": "600",
        "scheduleToStartTimeout": "NONE",
        "heartbeatTimeout": "NONE",
        "decisionTaskCompletedEventId": 4,
    }
    task = swf.poll_activity_task()
    assert (task["input"], task["workflowExecution"]) == (text, execution)
    swf.client.respond_activity_task_completed(taskToken=task["taskToken"], result=text)
    attributes = get_last_attributes(swf.run_decision_task(COMPLETE), "ActivityTaskCompleted")
    assert attributes["result"] == text


def test_a_failure_is_not_retried_and_invalidates_the_token(swf):
    execution, token = start_activity(swf)
    swf.client.respond_activity_task_failed(taskToken=token, reason="Declined", details="card")
    assert swf.count_pending_activity_tasks(taskList=ACTIVITY_LIST)["count"] == 0
    assert catch_fault(swf.client.respond_activity_task_completed, taskToken=token) == (
        "UnknownResourceFault",
        "Unknown activity, scheduledEventId = 5",
    )
    assert get_last_attributes(swf.run_decision_task(COMPLETE), "ActivityTaskFailed") == {
        "reason": "Declined",
        "details": "card",
        "scheduledEventId": 5,
        "startedEventId": 6,
    }
    fault = catch_fault(swf.client.record_activity_task_heartbeat, taskToken=token)
    assert (
        fault[1]
        == f"Unknown execution: WorkflowExecution=[workflowId=w, runId={execution['runId']}]"
    )


def test_a_heartbeat_reports_a_cancel_request(swf):
    execution, token = start_activity(swf)
    assert not swf.client.record_activity_task_heartbeat(taskToken=token)["cancelRequested"]
    swf.signal_workflow_execution(**execution, signalName="stop")
    swf.run_decision_task(CANCEL)
    assert swf.client.record_activity_task_heartbeat(taskToken=token)["cancelRequested"]
    swf.client.respond_activity_task_canceled(taskToken=token, details="undone")
    assert get_last_attributes(swf.run_decision_task(COMPLETE), "ActivityTaskCanceled") == {
        "details": "undone",
        "scheduledEventId": 5,
        "startedEventId": 6,
        "latestCancelRequestedEventId": 11,
    }


def test_a_worker_may_cancel_a_task_without_a_request(swf):
    _, token = start_activity(swf)
    swf.client.respond_activity_task_canceled(taskToken=token)
    assert "ActivityTaskCanceled" in list_event_types(swf.run_decision_task(COMPLETE))


def test_a_queued_task_is_cancelled_immediately(swf):
    swf.start()
    swf.run_decision_task(schedule_activity(), CANCEL)
    attributes = get_last_attributes(swf.run_decision_task(COMPLETE), "ActivityTaskCanceled")
    assert attributes["startedEventId"] == 0


def test_all_four_timeouts(swf):
    execution = swf.start()
    unpolled_list = {"name": "unpolled"}
    swf.run_decision_task(
        schedule_activity("a", startToCloseTimeout="1"),
        schedule_activity("b", heartbeatTimeout="2"),
        schedule_activity("c", scheduleToStartTimeout="0", taskList=unpolled_list),
        schedule_activity("d", scheduleToCloseTimeout="1", taskList=unpolled_list),
    )
    swf.poll_activity_task()
    swf.client.record_activity_task_heartbeat(
        taskToken=swf.poll_activity_task()["taskToken"], details="half"
    )
    while list_event_types(events := swf.run_decision_task()).count("ActivityTaskTimedOut") < 4:
        pass
    timeouts = [
        event["activityTaskTimedOutEventAttributes"]
        for event in events
        if "TimedOut" in event["eventType"]
    ]
    assert {
        timeout["scheduledEventId"]: (timeout["timeoutType"], timeout.get("details"))
        for timeout in timeouts
    } == {
        5: ("START_TO_CLOSE", None),
        6: ("HEARTBEAT", "half"),
        7: ("SCHEDULE_TO_START", None),
        8: ("SCHEDULE_TO_CLOSE", None),
    }
    assert swf.get_execution_info(execution)["executionStatus"] == "OPEN"


def test_tasks_are_dispatched_by_priority_across_runs_and_types(swf):
    other_type = {"name": "other", "version": "1"}
    swf.register_activity_type(**other_type, defaultTaskList=ACTIVITY_LIST)
    timeouts = dict.fromkeys(
        [
            "startToCloseTimeout",
            "scheduleToCloseTimeout",
            "scheduleToStartTimeout",
            "heartbeatTimeout",
        ],
        "NONE",
    )
    priorities = [0, -(2**31), 5, 2**31 - 1, -1, 7]
    for index, priority in enumerate(priorities):
        swf.start(f"w{index}")
        type_ = other_type if index % 2 else ACTIVITY_TYPE
        swf.run_decision_task(
            schedule_activity(
                str(priority), activityType=type_, taskPriority=str(priority), **timeouts
            )
        )
    assert swf.count_pending_activity_tasks(taskList=ACTIVITY_LIST)["count"] == 6
    polled_priorities = [int(swf.poll_activity_task()["activityId"]) for _ in priorities]
    assert polled_priorities == sorted(priorities, reverse=True)
    assert swf.count_pending_activity_tasks(taskList=ACTIVITY_LIST)["count"] == 0


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("absent", "ACTIVITY_TYPE_DOES_NOT_EXIST"),
        ("deprecated", "ACTIVITY_TYPE_DEPRECATED"),
        ("no_defaults", "DEFAULT_TASK_LIST_UNDEFINED"),
        ("step", "ACTIVITY_ID_ALREADY_IN_USE"),
    ],
)
def test_a_task_that_cannot_be_scheduled_schedules_a_decision_task(swf, name, cause):
    swf.register_activity_type(name="no_defaults", version="1")
    swf.register_activity_type(name="deprecated", version="1")
    swf.deprecate_activity_type(activityType={"name": "deprecated", "version": "1"})
    type_ = {"name": name, "version": "1"}
    swf.start()
    swf.run_decision_task(
        schedule_activity("a" if name == "step" else "b"),
        schedule_activity("a", activityType=type_),
    )
    assert get_last_attributes(swf.run_decision_task(COMPLETE), "ScheduleActivityTaskFailed") == {
        "activityId": "a",
        "activityType": type_,
        "cause": cause,
        "decisionTaskCompletedEventId": 4,
    }


def test_each_missing_default_has_its_own_cause(swf):
    swf.register_activity_type(name="no_defaults", version="1", defaultTaskList=ACTIVITY_LIST)
    fields = {"activityType": {"name": "no_defaults", "version": "1"}}
    execution = swf.start()
    for name, cause in [
        ("scheduleToStartTimeout", "DEFAULT_SCHEDULE_TO_START_TIMEOUT_UNDEFINED"),
        ("scheduleToCloseTimeout", "DEFAULT_SCHEDULE_TO_CLOSE_TIMEOUT_UNDEFINED"),
        ("startToCloseTimeout", "DEFAULT_START_TO_CLOSE_TIMEOUT_UNDEFINED"),
        ("heartbeatTimeout", "DEFAULT_HEARTBEAT_TIMEOUT_UNDEFINED"),
    ]:
        swf.run_decision_task(schedule_activity(**fields))
        assert swf.wait_for_event(execution, "ScheduleActivityTaskFailed")["cause"] == cause
        fields[name] = "60"


def test_repeated_large_inputs_are_read_from_any_page(swf):
    execution, text = swf.start(), "".join(map(str, range(5_000)))
    inputs = [f"{text} {index}" for index in range(3)]
    swf.run_decision_task(*(schedule_activity(item[-1], input=item) for item in inputs))
    page = swf.get_workflow_execution_history(
        execution=execution, reverseOrder=True, maximumPageSize=2
    )
    assert [get_attributes(event)["input"] for event in page["events"]] == inputs[:0:-1]
