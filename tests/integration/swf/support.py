"""boto3 pointed at a local endpoint, with every reply checked against botocore's model."""

import json
import uuid
from functools import cache

import pytest
from boto3 import Session
from botocore.config import Config
from botocore.exceptions import ClientError
from botocore.validate import ParamValidator

from tests.support.managed_process import LOOPBACK, find_free_port
from tests.support.polling import wait_until_sync

WORKFLOW_TYPE = {"name": "flow", "version": "1"}
ACTIVITY_TYPE = {"name": "step", "version": "1"}
DECISION_LIST = {"name": "decisions"}
ACTIVITY_LIST = {"name": "activities"}
ALL_TIME = {"oldestDate": 0}


class Endpoint:
    def __init__(self, processes, *arguments, port=None, poll_seconds=20, **env):
        self.port = port or find_free_port()
        self.url = f"http://{LOOPBACK}:{self.port}"
        self.process = processes.start(
            "swf", "--port", self.port, "--poll-seconds", poll_seconds, *arguments, **env
        )
        self.process.wait_for_log("is ready")


@cache
def _get_session():
    return Session()


def connect(url, key="dummy", secret="dummy", **config):
    client = _get_session().client(
        "swf",
        "us-east-1",
        endpoint_url=url,
        aws_access_key_id=key,
        aws_secret_access_key=secret,
        config=Config(**{"retries": {"total_max_attempts": 1}, "proxies": {}, **config}),
    )
    client.meta.events.register("after-call.swf.*", _check_reply)
    return client


def _check_reply(http_response, model, **_):
    reply = json.loads(http_response.content)
    if http_response.status_code != 200:
        code = reply["__type"].partition("#")[2]
        assert http_response.status_code == 400, reply
        assert code.endswith("Exception") or code in [shape.name for shape in model.error_shapes]
    elif model.output_shape is None:
        assert reply == {}
    elif reply.get("startedEventId") == 0:
        assert reply.keys() <= {"startedEventId", "previousStartedEventId"}
    else:
        report = ParamValidator().validate(reply, model.output_shape)
        assert not report.has_errors(), report.generate_report()
        _check_limits(reply, model.output_shape)


def _check_limits(value, shape):
    """botocore's validator checks neither enums nor upper limits."""
    if shape.type_name == "structure":
        for name, member in value.items():
            _check_limits(member, shape.members[name])
    elif shape.type_name == "list":
        for member in value:
            _check_limits(member, shape.member)
    elif shape.type_name == "string":
        assert len(value) <= shape.metadata.get("max", len(value))
        assert value in (shape.enum or [value])


def catch_fault(call, *arguments, **parameters):
    """Returns the code and message of the fault that `call` must raise."""
    with pytest.raises(ClientError) as raised:
        call(*arguments, **parameters)
    error = raised.value.response["Error"]
    return error["Code"], error["Message"]


def build_decision(type_name, **fields):
    return {
        "decisionType": type_name,
        f"{type_name[0].lower()}{type_name[1:]}DecisionAttributes": fields,
    }


def schedule_activity(activity_id="a", **fields):
    return build_decision(
        "ScheduleActivityTask", activityId=activity_id, **{"activityType": ACTIVITY_TYPE, **fields}
    )


def start_child(workflow_id, **fields):
    fields = {"workflowType": WORKFLOW_TYPE, "taskList": {"name": workflow_id}, **fields}
    return build_decision("StartChildWorkflowExecution", workflowId=workflow_id, **fields)


COMPLETE = {"decisionType": "CompleteWorkflowExecution"}


def get_attributes(event):
    [attributes] = [value for name, value in event.items() if name.endswith("EventAttributes")]
    return attributes


def list_event_types(events):
    return [event["eventType"] for event in events]


def get_last_attributes(events, type_name):
    return [get_attributes(event) for event in events if event["eventType"] == type_name][-1]


class Domain:
    """A new domain with one workflow type and one activity type, and helpers that use them."""

    def __init__(self, client, retention="1"):
        self.client = client
        self.name = f"domain-{uuid.uuid4().hex[:8]}"
        client.register_domain(name=self.name, workflowExecutionRetentionPeriodInDays=retention)
        self.register_workflow_type(
            **WORKFLOW_TYPE,
            defaultTaskList=DECISION_LIST,
            defaultTaskStartToCloseTimeout="NONE",
            defaultExecutionStartToCloseTimeout="3600",
            defaultChildPolicy="TERMINATE",
        )
        self.register_activity_type(
            **ACTIVITY_TYPE,
            defaultTaskList=ACTIVITY_LIST,
            defaultTaskStartToCloseTimeout="NONE",
            defaultTaskHeartbeatTimeout="NONE",
            defaultTaskScheduleToStartTimeout="NONE",
            defaultTaskScheduleToCloseTimeout="600",
        )

    def __getattr__(self, operation):
        return lambda **parameters: getattr(self.client, operation)(domain=self.name, **parameters)

    def start(self, workflow_id="w", **parameters):
        response = self.start_workflow_execution(
            workflowId=workflow_id, **{"workflowType": WORKFLOW_TYPE, **parameters}
        )
        return {"workflowId": workflow_id, "runId": response["runId"]}

    def poll_decision_task(self, task_list="decisions", **parameters):
        task = self.poll_for_decision_task(taskList={"name": task_list}, **parameters)
        assert "taskToken" in task, "the poll returned no decision task"
        return task

    def poll_activity_task(self, task_list="activities", **parameters):
        task = self.poll_for_activity_task(taskList={"name": task_list}, **parameters)
        assert "taskToken" in task, "the poll returned no activity task"
        return task

    def complete_decision_task(self, task, *decisions, **parameters):
        self.client.respond_decision_task_completed(
            taskToken=task["taskToken"], decisions=decisions, **parameters
        )

    def run_decision_task(self, *decisions, task_list="decisions", **parameters):
        """Polls for the next decision task and completes it. Returns the task's events."""
        task = self.poll_decision_task(task_list)
        self.complete_decision_task(task, *decisions, **parameters)
        return task["events"]

    def get_history(self, execution):
        return self.get_workflow_execution_history(execution=execution)["events"]

    def get_execution_info(self, execution):
        return self.describe_workflow_execution(execution=execution)["executionInfo"]

    def wait_for_event(self, execution, type_name):
        """Waits for an event of this type, and returns the attributes of the latest."""
        wait_until_sync(
            lambda: type_name in list_event_types(self.get_history(execution)), type_name
        )
        return get_last_attributes(self.get_history(execution), type_name)
