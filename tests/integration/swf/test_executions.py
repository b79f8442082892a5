from datetime import timedelta

from perdure.shared.runtime import read_wall_clock_ms
from tests.integration.swf.support import (
    ALL_TIME,
    COMPLETE,
    DECISION_LIST,
    build_decision,
    catch_fault,
    get_last_attributes,
    list_event_types,
    schedule_activity,
    start_child,
)
from tests.support.polling import wait_until_sync


def wait_for_next_millisecond():
    """Runs that start or close in the same millisecond are listed in any order."""
    now_ms = read_wall_clock_ms()
    wait_until_sync(lambda: read_wall_clock_ms() > now_ms, "the clock")


def list_workflow_ids(swf, state, **parameters):
    """Lists in pages of two, checks the total against the count operation, and joins the ids."""
    paginator = swf.client.get_paginator(f"list_{state}_workflow_executions")
    pages = paginator.paginate(domain=swf.name, maximumPageSize=2, **parameters)
    ids = [info["execution"]["workflowId"] for page in pages for info in page["executionInfos"]]
    parameters.pop("reverseOrder", None)
    assert getattr(swf, f"count_{state}_workflow_executions")(**parameters)["count"] == len(ids)
    return "".join(ids)


def test_an_id_can_be_reused_after_its_run_has_closed(swf):
    first = swf.start()
    assert catch_fault(swf.start)[0] == "WorkflowExecutionAlreadyStartedFault"
    swf.terminate_workflow_execution(workflowId="w", reason="why", details="d")
    for operation in swf.terminate_workflow_execution, swf.request_cancel_workflow_execution:
        assert catch_fault(operation, workflowId="w") == (
            "UnknownResourceFault",
            "Unknown execution, workflowId = w",
        )
    second = swf.start()
    assert catch_fault(swf.terminate_workflow_execution, **first)[0] == "UnknownResourceFault"
    assert swf.get_execution_info(second)["executionStatus"] == "OPEN"
    terminated = get_last_attributes(swf.get_history(first), "WorkflowExecutionTerminated")
    assert (terminated["reason"], terminated["details"]) == ("why", "d")
    by_id = {"startTimeFilter": ALL_TIME, "executionFilter": {"workflowId": "w"}}
    assert (list_workflow_ids(swf, "open", **by_id), list_workflow_ids(swf, "closed", **by_id)) == (
        "w",
        "w",
    )


def test_describe_returns_configuration_and_open_counts(swf):
    execution = swf.start(tagList=["a", ""], taskPriority="4", lambdaRole="arn:role")
    timer = build_decision("StartTimer", timerId="t", startToFireTimeout="600")
    swf.run_decision_task(
        schedule_activity("a"),
        schedule_activity("b"),
        timer,
        start_child("child"),
        executionContext="so far",
    )
    swf.wait_for_event(execution, "ChildWorkflowExecutionStarted")
    swf.request_cancel_workflow_execution(**execution)
    description = swf.describe_workflow_execution(execution=execution)
    assert description["executionConfiguration"] == {
        "taskList": DECISION_LIST,
        "taskPriority": "4",
        "taskStartToCloseTimeout": "NONE",
        "executionStartToCloseTimeout": "3600",
        "childPolicy": "TERMINATE",
        "lambdaRole": "arn:role",
    }
    assert description["openCounts"] == {
        "openActivityTasks": 2,
        "openDecisionTasks": 1,
        "openTimers": 1,
        "openChildWorkflowExecutions": 1,
        "openLambdaFunctions": 0,
    }
    assert description["latestExecutionContext"] == "so far"
    assert (
        description["latestActivityTaskTimestamp"]
        == swf.get_history(execution)[5]["eventTimestamp"]
    )
    assert description["executionInfo"]["cancelRequested"]
    assert description["executionInfo"]["tagList"] == ["a", ""]


def test_a_history_is_paginated_in_both_orders(swf):
    execution = swf.start()
    swf.run_decision_task(*[build_decision("RecordMarker", markerName="m")] * 1_100, COMPLETE)
    paginator = swf.client.get_paginator("get_workflow_execution_history")
    for reverse in False, True:
        pages = list(paginator.paginate(domain=swf.name, execution=execution, reverseOrder=reverse))
        assert [len(page["events"]) for page in pages] == [1_000, 105]
        ids = [event["eventId"] for page in pages for event in page["events"]]
        assert ids == sorted(range(1, 1_106), reverse=reverse)
    error = catch_fault(swf.get_workflow_execution_history, execution=execution, nextPageToken="x")
    assert error[0] == "ValidationException"


def test_listing_and_counting(swf):
    swf.register_workflow_type(name="flow", version="2")
    second_version = {
        "workflowType": {"name": "flow", "version": "2"},
        "taskStartToCloseTimeout": "NONE",
        "executionStartToCloseTimeout": "600",
        "childPolicy": "ABANDON",
    }
    runs = {}
    for name in "abcde":
        parameters = (
            second_version if name == "e" else {"tagList": ["vowel"] if name == "a" else []}
        )
        runs[name] = swf.start(name, taskList={"name": name}, **parameters)
        wait_for_next_millisecond()
    start_times = {
        name: swf.get_execution_info(run)["startTimestamp"] for name, run in runs.items()
    }
    all_time_filter = {"startTimeFilter": ALL_TIME}

    assert list_workflow_ids(swf, "open", **all_time_filter) == "edcba"
    assert list_workflow_ids(swf, "open", **all_time_filter, reverseOrder=True) == "abcde"
    assert list_workflow_ids(swf, "open", **all_time_filter, tagFilter={"tag": "vowel"}) == "a"
    assert list_workflow_ids(swf, "open", **all_time_filter, typeFilter={"name": "flow"}) == "edcba"
    assert (
        list_workflow_ids(
            swf, "open", **all_time_filter, typeFilter={"name": "flow", "version": "2"}
        )
        == "e"
    )
    later = {"oldestDate": start_times["e"] + timedelta(seconds=1)}
    earlier = {**ALL_TIME, "latestDate": start_times["a"] - timedelta(seconds=1)}
    assert list_workflow_ids(swf, "open", startTimeFilter=later) == ""
    assert list_workflow_ids(swf, "open", startTimeFilter=earlier) == ""

    for name, verb in ("c", "Complete"), ("d", "ContinueAsNew"), ("a", "Fail"):
        swf.run_decision_task({"decisionType": f"{verb}WorkflowExecution"}, task_list=name)
        wait_for_next_millisecond()
    assert list_workflow_ids(swf, "open", **all_time_filter) == "deb"
    assert list_workflow_ids(swf, "closed", **all_time_filter) == "dca"
    assert list_workflow_ids(swf, "closed", closeTimeFilter=ALL_TIME) == "adc"
    continued = {"status": "CONTINUED_AS_NEW"}
    assert list_workflow_ids(swf, "closed", **all_time_filter, closeStatusFilter=continued) == "d"


def test_filters_that_exclude_each_other(swf):
    for parameters in (
        {},
        {"startTimeFilter": ALL_TIME, "closeTimeFilter": ALL_TIME},
        {"startTimeFilter": ALL_TIME, "tagFilter": {"tag": "t"}, "typeFilter": {"name": "flow"}},
    ):
        fault = catch_fault(swf.list_closed_workflow_executions, **parameters)
        assert fault[0] == "ValidationException"


def test_an_id_may_be_long_and_in_any_script(swf):
    execution = swf.start("注文 " * 60)
    swf.run_decision_task(COMPLETE)
    assert list_event_types(swf.get_history(execution))[-1] == "WorkflowExecutionCompleted"
