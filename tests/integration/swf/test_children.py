import pytest

from tests.integration.swf.support import (
    COMPLETE,
    WORKFLOW_TYPE,
    build_decision,
    get_attributes,
    get_last_attributes,
    list_event_types,
    start_child,
)


def start_parent_and_child(swf, child_fields=(), **parent_fields):
    parent = swf.start(**parent_fields)
    swf.run_decision_task(start_child("child", **dict(child_fields)))
    return parent, swf.wait_for_event(parent, "ChildWorkflowExecutionStarted")["workflowExecution"]


@pytest.mark.parametrize(
    ("outcome", "verb", "fields"),
    [
        ("Completed", "Complete", {"result": "r"}),
        ("Failed", "Fail", {"reason": "why", "details": "d"}),
        ("Canceled", "Cancel", {"details": "d"}),
        ("Terminated", None, {}),
        ("TimedOut", None, {"timeoutType": "START_TO_CLOSE"}),
    ],
)
def test_a_parent_receives_its_childs_outcome(swf, outcome, verb, fields):
    timeout = "1" if outcome == "TimedOut" else "600"
    parent, child_execution = start_parent_and_child(swf, {"executionStartToCloseTimeout": timeout})
    assert swf.get_execution_info(child_execution)["parent"] == parent
    assert get_attributes(swf.get_history(child_execution)[0])["parentInitiatedEventId"] == 5
    if verb:
        swf.run_decision_task(
            build_decision(f"{verb}WorkflowExecution", **fields), task_list="child"
        )
    elif outcome == "Terminated":
        swf.terminate_workflow_execution(**child_execution)
    expected = {
        "workflowExecution": child_execution,
        "workflowType": WORKFLOW_TYPE,
        "initiatedEventId": 5,
        "startedEventId": 6,
        **fields,
    }
    assert swf.wait_for_event(parent, f"ChildWorkflowExecution{outcome}") == expected
    page = swf.get_workflow_execution_history(
        execution=parent, reverseOrder=True, maximumPageSize=2
    )
    assert get_last_attributes(page["events"], f"ChildWorkflowExecution{outcome}") == expected


@pytest.mark.parametrize(
    ("policy", "type_name"),
    [
        ("TERMINATE", "WorkflowExecutionTerminated"),
        ("REQUEST_CANCEL", "WorkflowExecutionCancelRequested"),
    ],
)
def test_terminating_a_parent_applies_the_policy(swf, policy, type_name):
    parent, child_execution = start_parent_and_child(swf, childPolicy="ABANDON")
    swf.terminate_workflow_execution(**parent, childPolicy=policy)
    attributes = get_last_attributes(swf.get_history(parent), "WorkflowExecutionTerminated")
    assert attributes["childPolicy"] == policy
    assert swf.wait_for_event(child_execution, type_name)["cause"] == "CHILD_POLICY_APPLIED"


def test_a_parents_timeout_applies_its_own_policy(swf):
    parent, child_execution = start_parent_and_child(
        swf, {"childPolicy": "ABANDON"}, executionStartToCloseTimeout="2"
    )
    assert swf.wait_for_event(parent, "WorkflowExecutionTimedOut") == {
        "timeoutType": "START_TO_CLOSE",
        "childPolicy": "TERMINATE",
    }
    attributes = swf.wait_for_event(child_execution, "WorkflowExecutionTerminated")
    assert attributes["cause"] == "CHILD_POLICY_APPLIED"


@pytest.mark.parametrize("outcome", ["completes", "abandons"])
def test_a_child_stays_open_after_its_parent_completes_or_abandons_it(swf, outcome):
    parent, child_execution = start_parent_and_child(
        swf, childPolicy="ABANDON" if outcome == "abandons" else "TERMINATE"
    )
    if outcome == "abandons":
        swf.terminate_workflow_execution(**parent)
    else:
        swf.run_decision_task(COMPLETE)
    swf.run_decision_task(
        build_decision("StartTimer", timerId="t", startToFireTimeout="0"), task_list="child"
    )
    swf.run_decision_task(COMPLETE, task_list="child")
    assert swf.get_execution_info(child_execution)["closeStatus"] == "COMPLETED"


def test_a_child_that_continues_as_new_reports_its_last_result(swf):
    parent, _ = start_parent_and_child(swf)
    continue_as_new = build_decision("ContinueAsNewWorkflowExecution", taskList={"name": "child"})
    swf.run_decision_task(continue_as_new, task_list="child")
    swf.run_decision_task(
        build_decision("CompleteWorkflowExecution", result="last"), task_list="child"
    )
    assert swf.wait_for_event(parent, "ChildWorkflowExecutionCompleted")["result"] == "last"


def test_a_child_needs_a_known_type_and_an_id_that_is_not_open(swf):
    swf.start("busy", taskList={"name": "elsewhere"})
    parent = swf.start()
    unknown_type = {"name": "absent", "version": "1"}
    swf.run_decision_task(start_child("child", workflowType=unknown_type, control="c"))
    assert get_last_attributes(
        swf.run_decision_task(start_child("busy")), "StartChildWorkflowExecutionFailed"
    ) == {
        "workflowId": "child",
        "workflowType": unknown_type,
        "cause": "WORKFLOW_TYPE_DOES_NOT_EXIST",
        "control": "c",
        "initiatedEventId": 0,
        "decisionTaskCompletedEventId": 4,
    }
    task = swf.poll_decision_task()
    failure = get_last_attributes(task["events"], "StartChildWorkflowExecutionFailed")
    assert failure["cause"] == "WORKFLOW_ALREADY_RUNNING"
    swf.terminate_workflow_execution(workflowId="busy")
    swf.complete_decision_task(task, start_child("busy"))
    attributes = swf.wait_for_event(parent, "ChildWorkflowExecutionStarted")
    assert attributes["workflowType"] == WORKFLOW_TYPE


@pytest.mark.parametrize(
    ("type_name", "fields", "received", "confirmed"),
    [
        ("Signal", {"signalName": "s", "input": "i"}, "Signaled", "Signaled"),
        ("RequestCancel", {}, "CancelRequested", "CancelRequested"),
    ],
)
def test_a_run_signals_or_cancels_an_external_run(swf, type_name, fields, received, confirmed):
    type_name = f"{type_name}ExternalWorkflowExecution"
    target = swf.start("target", taskList={"name": "elsewhere"})
    sender = swf.start()
    swf.run_decision_task(
        build_decision(type_name, workflowId="target", **fields),
        build_decision(type_name, workflowId="target", runId="wrong", control="c", **fields),
    )
    assert swf.wait_for_event(sender, f"ExternalWorkflowExecution{confirmed}") == {
        "workflowExecution": target,
        "initiatedEventId": 5,
    }
    assert swf.wait_for_event(sender, f"{type_name}Failed") == {
        "workflowId": "target",
        "runId": "wrong",
        "cause": "UNKNOWN_EXTERNAL_WORKFLOW_EXECUTION",
        "control": "c",
        "initiatedEventId": 6,
        "decisionTaskCompletedEventId": 4,
    }
    events = swf.get_history(target)
    assert list_event_types(events)[2:] == [f"WorkflowExecution{received}"]
    assert get_attributes(events[2]) == {
        "externalWorkflowExecution": sender,
        "externalInitiatedEventId": 5,
        **fields,
    }


def test_each_missing_default_has_its_own_cause(swf):
    swf.register_workflow_type(name="no_defaults", version="1")
    fields = {"workflowId": "child", "workflowType": {"name": "no_defaults", "version": "1"}}
    parent = swf.start()
    for name, value, cause in [
        ("executionStartToCloseTimeout", "60", "EXECUTION_START_TO_CLOSE_TIMEOUT"),
        ("taskList", {"name": "child"}, "TASK_LIST"),
        ("taskStartToCloseTimeout", "60", "TASK_START_TO_CLOSE_TIMEOUT"),
        ("childPolicy", "ABANDON", "CHILD_POLICY"),
    ]:
        swf.run_decision_task(build_decision("StartChildWorkflowExecution", **fields))
        failure = swf.wait_for_event(parent, "StartChildWorkflowExecutionFailed")
        assert failure["cause"] == f"DEFAULT_{cause}_UNDEFINED"
        fields[name] = value
