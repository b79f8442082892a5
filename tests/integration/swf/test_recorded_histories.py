"""Repeats the calls that produced each history recorded from AWS, and expects the same history."""

import json

import pytest

from tests.integration.swf.support import Domain, build_decision, get_attributes
from tests.support.polling import wait_until_sync
from tests.support.processes import CHECKOUT

RECORDINGS_DIRECTORY = CHECKOUT.parent / "shared" / "data" / "swf-histories"
RECORDING_NAMES = [
    "cancel_requested",
    "chain_send_result",
    "child_workflow",
    "failing_activity_input",
    "failing_workflow_input",
    "simpleflow_activity_rerun",
    "simpleflow_idempotent",
    "timer_and_cancel",
    "wait_signal",
    "without_replays",
]
DECISION_TYPE_BY_EVENT_TYPE = {
    "ActivityTaskScheduled": "ScheduleActivityTask",
    "MarkerRecorded": "RecordMarker",
    "StartChildWorkflowExecutionInitiated": "StartChildWorkflowExecution",
    "TimerCanceled": "CancelTimer",
    "TimerStarted": "StartTimer",
    "WorkflowExecutionCanceled": "CancelWorkflowExecution",
    "WorkflowExecutionCompleted": "CompleteWorkflowExecution",
    "WorkflowExecutionFailed": "FailWorkflowExecution",
}

pytestmark = pytest.mark.skipif(
    not RECORDINGS_DIRECTORY.is_dir(),
    reason="the histories recorded from AWS are not beside the checkout",
)


def omit_event_ids(fields):
    return {name: value for name, value in fields.items() if not name.endswith("EventId")}


def normalize_events(events):
    """Removes times, run ids and the priorities that `infer_decision` adds."""
    for event in events:
        del event["eventTimestamp"]
        if event["eventType"] == "ActivityTaskScheduled":
            get_attributes(event).pop("taskPriority", None)
        get_attributes(event).get("workflowExecution", {}).pop("runId", None)
        if event["eventType"] == "DecisionTaskScheduled":  # AWS added this between the recordings
            get_attributes(event).setdefault("scheduleToStartTimeout", "NONE")
    return events


class HistoryReproducer:
    def __init__(self, swf, recorded):
        self.swf = swf
        self.recorded = recorded
        self.tokens = {}  # by started event id
        self.execution = None
        self.child_task = None

    def get_event_attributes(self, event_id):
        return get_attributes(self.recorded[event_id - 1])

    def infer_decision(self, event):
        """Returns the decision that produced `event`."""
        fields = omit_event_ids(get_attributes(event))
        # SWF dispatches tasks of equal priority in any order; priorities force the recorded order.
        for later_event in self.recorded:
            is_same_task = get_attributes(later_event).get("scheduledEventId") == event["eventId"]
            if is_same_task and later_event["eventType"] == "ActivityTaskStarted":
                fields["taskPriority"] = str(-later_event["eventId"])
        return build_decision(DECISION_TYPE_BY_EVENT_TYPE[event["eventType"]], **fields)

    def run(self):
        all_attributes = [get_attributes(event) for event in self.recorded]
        for field in ("workflowType", "activityType"):
            register = getattr(self.swf, f"register_{field.removesuffix('Type')}_type")
            for name, version in {
                (item[field]["name"], item[field]["version"])
                for item in all_attributes
                if field in item
            }:
                register(name=name, version=version)
        for event in self.recorded:
            self.trigger_event(event["eventId"], event["eventType"], get_attributes(event))
            self.wait_for_event(event["eventId"])
        return self.swf.get_history(self.execution)

    def wait_for_event(self, event_id):
        wait_until_sync(
            lambda: len(self.swf.get_history(self.execution)) >= event_id, f"event {event_id}"
        )

    def trigger_event(self, event_id, event_type, fields):
        swf, client = self.swf, self.swf.client
        match event_type:
            case "WorkflowExecutionStarted":
                self.execution = swf.start(**omit_event_ids(fields))
            case "DecisionTaskStarted" | "ActivityTaskStarted":
                poll = (
                    swf.poll_decision_task
                    if event_type == "DecisionTaskStarted"
                    else swf.poll_activity_task
                )
                task_list = self.get_event_attributes(fields["scheduledEventId"])["taskList"][
                    "name"
                ]
                task = poll(task_list, identity=fields["identity"])
                if task["workflowExecution"] != self.execution:
                    self.child_task, task = task, poll(task_list, identity=fields["identity"])
                assert task["startedEventId"] == event_id
                self.tokens[event_id] = task["taskToken"]
            case "DecisionTaskCompleted":
                decisions = [
                    self.infer_decision(later_event)
                    for later_event in self.recorded
                    if get_attributes(later_event).get("decisionTaskCompletedEventId") == event_id
                ]
                token = self.tokens[fields["startedEventId"]]
                client.respond_decision_task_completed(
                    taskToken=token, decisions=decisions, **omit_event_ids(fields)
                )
            case "ActivityTaskCompleted":
                token = self.tokens[fields["startedEventId"]]
                client.respond_activity_task_completed(taskToken=token, **omit_event_ids(fields))
            case "WorkflowExecutionSignaled":
                swf.signal_workflow_execution(**self.execution, **omit_event_ids(fields))
            case "WorkflowExecutionCancelRequested":
                swf.request_cancel_workflow_execution(**self.execution)
            case "ChildWorkflowExecutionCompleted":
                task_list = self.get_event_attributes(fields["initiatedEventId"])["taskList"][
                    "name"
                ]
                task = self.child_task or swf.poll_decision_task(task_list)
                swf.complete_decision_task(
                    task, build_decision("CompleteWorkflowExecution", result=fields["result"])
                )


@pytest.mark.parametrize(
    ("engine_client", "name"),
    [("client", name) for name in RECORDING_NAMES]
    + [
        ("embedded_client", name) for name in RECORDING_NAMES if name != "timer_and_cancel"
    ],  # it waits 2 s
)
def test_the_same_calls_give_the_same_history(request, engine_client, name):
    recorded = json.loads((RECORDINGS_DIRECTORY / f"{name}.json").read_text())["events"]
    if get_attributes(recorded[0]).get("tagList") == [None]:  # from an old client; boto3 rejects it
        del get_attributes(recorded[0])["tagList"]
    swf = Domain(request.getfixturevalue(engine_client))
    assert normalize_events(HistoryReproducer(swf, recorded).run()) == normalize_events(recorded)
