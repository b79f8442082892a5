"""Pins what the endpoint stores, and the tokens that clients hold across an upgrade.

Expected values are literals, so that no rename in the source can change them unnoticed.
"""

import json
from base64 import urlsafe_b64decode
from unittest.mock import ANY

import msgspec
import pytest

import perdure
from tests.integration.swf import support
from tests.support.processes import Processes


@pytest.fixture(scope="module")
def db(tmp_path_factory):
    return tmp_path_factory.mktemp("swf") / "swf.db"


@pytest.fixture(scope="module")
def client(isolated_from_aws, db):
    with Processes({"PERDURE_DB": str(db)}) as processes:
        yield support.connect(support.Endpoint(processes).url)


def unpack_token(token):
    return msgspec.msgpack.decode(urlsafe_b64decode(token + "=="))


async def test_catalog_keys_and_records(swf, db):
    arn = swf.client.describe_domain(name=swf.name)["domainInfo"]["arn"]
    swf.client.tag_resource(resourceArn=arn, tags=[{"key": "team", "value": "billing"}])
    swf.deprecate_activity_type(activityType=support.ACTIVITY_TYPE)
    swf.client.deprecate_domain(name=swf.name)
    async with perdure.connect(db=db) as perdure_client:
        domains = await perdure_client.store.catalog("swf-domains")
        workflow_types = await perdure_client.store.catalog(f"swf-workflow-types:{swf.name}")
        activity_types = await perdure_client.store.catalog(f"swf-activity-types:{swf.name}")
    assert json.loads(domains[swf.name]) == {
        "name": swf.name,
        "workflowExecutionRetentionPeriodInDays": "1",
        "tags": {"team": "billing"},
        "deprecationDate": ANY,
    }
    assert json.loads(workflow_types["flow/1"]) == {
        "domain": swf.name,
        "name": "flow",
        "version": "1",
        "defaultTaskList": {"name": "decisions"},
        "defaultTaskStartToCloseTimeout": "NONE",
        "defaultExecutionStartToCloseTimeout": "3600",
        "defaultChildPolicy": "TERMINATE",
        "creationDate": ANY,
    }
    activity_type = json.loads(activity_types["step/1"])
    assert 1e9 < activity_type["creationDate"] <= activity_type["deprecationDate"] < 1e10


async def test_workflow_id_prefix_and_failure_type(swf, db):
    swf.start("order")
    swf.run_decision_task(
        support.build_decision("FailWorkflowExecution", reason="declined", details="card")
    )
    async with perdure.connect(db=db) as perdure_client:
        failure = (await perdure_client.handle(f"swf:{swf.name}:order").describe()).failure
    assert (failure.type, failure.message, failure.details) == ("SwfFailure", "declined", "card")


def test_task_and_page_token_layouts(swf):
    execution = swf.start()
    workflow_id, run_id = f"swf:{swf.name}:w", execution["runId"]
    task = swf.poll_decision_task(maximumPageSize=1)
    task_token = unpack_token(task["taskToken"])
    assert task_token == [workflow_id, 0, ANY, 3]  # Release 0.1.0 has no started event id.
    assert unpack_token(task["nextPageToken"]) == [task_token[:3], run_id, 3, 0, [2, 3]]

    swf.complete_decision_task(task, support.schedule_activity())
    assert unpack_token(swf.poll_activity_task()["taskToken"]) == [workflow_id, 5, ANY]
    page = swf.get_workflow_execution_history(execution=execution, maximumPageSize=2)
    assert unpack_token(page["nextPageToken"]) == [3, 6]

    swf.register_workflow_type(name="other", version="1")
    page = swf.list_workflow_types(registrationStatus="REGISTERED", maximumPageSize=1)
    assert unpack_token(page["nextPageToken"]) == ["flow", "1"]

    swf.start("x")
    page = swf.list_open_workflow_executions(startTimeFilter=support.ALL_TIME, maximumPageSize=1)
    [info] = page["executionInfos"]
    started_ms = round(info["startTimestamp"].timestamp() * 1000)
    index_entry = "{:015d}{runId}swf:{}:{workflowId}".format(
        started_ms, swf.name, **info["execution"]
    )
    assert unpack_token(page["nextPageToken"]) == index_entry.encode()
