"""simpleflow's own commands, configured only with the endpoint's URL."""

import contextlib
import json
import os
import sys
from pathlib import Path

import pytest

from tests.integration.swf.support import (
    ALL_TIME,
    Domain,
    Endpoint,
    connect,
    get_last_attributes,
    list_event_types,
)
from tests.support.managed_process import ManagedProcess
from tests.support.processes import CHECKOUT

APP = "tests.integration.swf.simpleflow_app"


@pytest.mark.timeout(240)
def test_simpleflow_runs_unchanged_through_a_coordinator_crash(processes, tmp_path):
    coordinator = processes.start_coordinator()
    endpoint = Endpoint(processes)
    swf = Domain(connect(endpoint.url))
    connection_log = tmp_path / "connections"
    env = {
        **os.environ,
        "AWS_ENDPOINT_URL": endpoint.url,
        "SWF_DOMAIN": swf.name,
        "HOME": str(tmp_path),
        "PYTHONPATH": f"{Path(__file__).parent / 'network_guard'}{os.pathsep}{CHECKOUT}",
        "CONNECTION_LOG": str(connection_log),
    }
    with contextlib.ExitStack() as stack:

        def start_simpleflow(*arguments):
            command = [sys.executable, "-m", "simpleflow", *arguments]
            return stack.enter_context(
                ManagedProcess(command, tmp_path / "simpleflow.log", env=env)
            )

        stack.callback(lambda: print((tmp_path / "simpleflow.log").read_text()))
        workflows = [f"{APP}.{name}" for name in ("AllFeatures", "SignalWaiter", "Child")]
        start_simpleflow("decider.start", "-N", "2", "--task-list", "decisions", *workflows)
        start_simpleflow("worker.start", "-N", "2", "--task-list", "activities")
        for starter in (
            start_simpleflow(
                "workflow.start", workflows[0], "--workflow-id", "all", "--input", "[5]"
            ),
            start_simpleflow("workflow.start", workflows[1], "--workflow-id", "waits"),
        ):
            assert starter.wait() == 0
        infos = swf.list_open_workflow_executions(startTimeFilter=ALL_TIME)["executionInfos"]
        runs = {info["execution"]["workflowId"]: info["execution"] for info in infos}

        swf.wait_for_event(runs["all"], "MarkerRecorded")
        swf.signal_workflow_execution(workflowId="all", signalName="go")
        swf.wait_for_event(runs["all"], "StartChildWorkflowExecutionInitiated")
        coordinator.kill()
        assert swf.get_execution_info(runs["all"])["executionStatus"] == "OPEN"
        processes.start_coordinator()

        swf.request_cancel_workflow_execution(workflowId="waits")
        swf.wait_for_event(runs["waits"], "WorkflowExecutionCanceled")
        result = swf.wait_for_event(runs["all"], "WorkflowExecutionCompleted")["result"]

    assert json.loads(result) == [[6, 12], [0, 2, 4, 6], 42]
    events = swf.get_history(runs["all"])
    assert list_event_types(events).count("ActivityTaskStarted") == 6
    attributes = get_last_attributes(events, "ScheduleActivityTaskFailed")
    assert attributes["cause"] == "ACTIVITY_TYPE_DOES_NOT_EXIST"
    assert get_last_attributes(events, "TimerCanceled")["timerId"] == "long"
    assert set(connection_log.read_text().split()) == {endpoint.url}
