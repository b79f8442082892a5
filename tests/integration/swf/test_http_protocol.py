"""The HTTP protocol, request validation and authentication."""

import json
import os
import socket
from datetime import UTC, datetime, timedelta

import httpx
import pytest
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from perdure.shared.errors import SettingsError
from perdure.swf.model import SERVICE
from perdure.swf.signatures import parse_access_keys
from tests.integration.swf.support import (
    ACTIVITY_LIST,
    COMPLETE,
    Domain,
    Endpoint,
    catch_fault,
    connect,
)
from tests.support.processes import Processes
from tests.support.raw_http import send_as_user

LIST_DOMAINS_BODY = b'{"registrationStatus": "REGISTERED"}'


@pytest.fixture(scope="module")
def http():
    with httpx.Client(trust_env=False, timeout=60) as client:
        yield client


@pytest.fixture(scope="module")
def endpoint_with_keys(cluster):
    return Endpoint(cluster, poll_seconds=0.2, PERDURE_SWF_KEYS="first:s3cret/+=, second:other")


@pytest.fixture
def send_call(http, endpoint):
    def send_request(operation, body, **headers):
        headers = {"X-Amz-Target": f"SimpleWorkflowService.{operation}", **headers}
        return http.post(endpoint.url, content=body, headers=headers)

    return send_request


def get_fault_code(response):
    assert response.status_code == 400
    return response.json()["__type"].partition("#")[2]


def test_every_operation_in_the_model_is_served(send_call):
    assert len(SERVICE.operation_names) == 39
    for operation in SERVICE.operation_names:
        assert send_call(operation, b"{}").json()["message"].endswith(" must not be null")


def test_the_operation_is_the_last_segment_of_the_target(send_call):
    legacy_target = "com.amazonaws.swf.service.model.SimpleWorkflowService.ListDomains"
    response = send_call("", LIST_DOMAINS_BODY, **{"X-Amz-Target": legacy_target})
    assert response.headers["content-type"] == "application/x-amz-json-1.0"
    assert "domainInfos" in response.json()
    assert (
        get_fault_code(send_call("UnknownOperation", LIST_DOMAINS_BODY))
        == "UnknownOperationException"
    )


@pytest.mark.parametrize(
    ("body", "expected", "message_part"),
    [
        (b"{", "SerializationException", "not JSON"),
        (b'{"name": "\xff"}', "SerializationException", "not JSON"),
        (b'{"name": "\\ud800"}', "SerializationException", "not JSON"),
        (b"[" * 500_000, "SerializationException", "not JSON"),
        (b"[]", "SerializationException", "must be of type structure"),
        (b'{"name": 7}', "SerializationException", "name must be of type string"),
        (b'{"name": null}', "ValidationException", "Value null at 'name' failed to satisfy"),
        (b'{"name": ""}', "ValidationException", "length greater than or equal to 1"),
        (b'{"name": "%b"}' % (b"x" * 257), "ValidationException", "less than or equal to 256"),
        (b'{"name": "a:b"}', "ValidationException", "':'"),
        (b'{"name": "arn"}', "ValidationException", "'arn'"),
        (
            b'{"name": "a", "tags": [{"key": "!"}]}',
            "ValidationException",
            "'!' at 'tags.1.member.key'",
        ),
        (b'{"name": " a"}', "ValidationException", "whitespace"),
        (b" " * (2**20 + 1), "ValidationException", "1,048,576 bytes"),
    ],
    ids=range(14),
)
def test_an_invalid_request_gets_a_specific_fault(send_call, body, expected, message_part):
    response = send_call("RegisterDomain", body)
    assert get_fault_code(response) == expected
    assert message_part in response.json()["message"]


def test_a_task_token_must_be_valid_and_match_the_task_type(swf):
    swf.start()
    token = swf.poll_decision_task()["taskToken"]
    for invalid_token in "nonsense", token[:-6], token:
        report = swf.client.respond_activity_task_completed
        fault = catch_fault(report, taskToken=invalid_token)
        assert fault == ("ValidationException", "Invalid token")


def test_every_validation_error_is_reported_in_the_wording_of_aws(send_call):
    decisions = [{"decisionType": "CancelTimer"}]
    response = send_call("RespondDecisionTaskCompleted", json.dumps({"decisions": decisions}))
    assert response.json()["message"] == (
        "2 validation errors detected: "
        "Value null at 'decisions.1.member.cancelTimerDecisionAttributes.timerId' "
        "failed to satisfy constraint: Member must not be null; "
        "Value null at 'taskToken' failed to satisfy constraint: Member must not be null"
    )


def test_a_fault_names_the_decision_task_that_was_already_answered(swf):
    execution = swf.start()
    first_token = swf.poll_decision_task()["taskToken"]
    respond = swf.client.respond_decision_task_completed
    respond(taskToken=first_token)
    swf.signal_workflow_execution(workflowId=execution["workflowId"], signalName="go")
    swf.poll_decision_task()
    message = "Unknown decision task, scheduledEventId = 2"
    assert catch_fault(respond, taskToken=first_token) == ("UnknownResourceFault", message)
    assert catch_fault(swf.start, execution["workflowId"])[1] == "Already Started"


def test_an_arn_names_the_region_of_the_request(swf, send_call):
    authorization = "AWS4-HMAC-SHA256 Credential=any/20300101/eu-west-3/swf/aws4_request"
    body = json.dumps({"name": swf.name})
    info = send_call("DescribeDomain", body, Authorization=authorization).json()["domainInfo"]
    assert info["arn"] == f"arn:aws:swf:eu-west-3:123456789012:/domain/{swf.name}"


def test_no_connection_stays_open_for_a_forked_client_to_share(endpoint):
    with socket.create_connection(("127.0.0.1", httpx.URL(endpoint.url).port), 30) as connection:
        connection.sendall(b"POST / HTTP/1.1\r\nHost: localhost\r\n\r\n")
        response = b"".join(iter(lambda: connection.recv(4096), b""))
    assert b"connection: close" in response


def test_a_call_that_an_sdk_retries_takes_effect_once(swf, send_call):
    def send_twice(operation, **fields):
        body = json.dumps({"domain": swf.name, "workflowId": "w", **fields})
        responses = [
            send_call(operation, body, **{"amz-sdk-invocation-id": "same"}) for _ in range(2)
        ]
        assert [response.status_code for response in responses] == [200, 200]
        assert responses[0].json() == responses[1].json()

    send_twice("StartWorkflowExecution", workflowType={"name": "flow", "version": "1"})
    send_twice("SignalWorkflowExecution", signalName="once")
    task = swf.poll_decision_task()
    assert task["startedEventId"] == 4
    send_twice("RespondDecisionTaskCompleted", taskToken=task["taskToken"], decisions=[COMPLETE])


def test_a_web_page_cannot_use_an_endpoint_without_keys(send_call):
    assert (
        get_fault_code(send_call("ListDomains", LIST_DOMAINS_BODY, Origin="http://localhost"))
        == "AccessDeniedException"
    )


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a socket to another user")
def test_another_local_user_cannot_use_an_endpoint_without_keys(endpoint):
    address = ("127.0.0.1", httpx.URL(endpoint.url).port)
    response = send_as_user(4321, address, "POST / HTTP/1.1\r\nHost: localhost")
    assert b"Requests from another user need access keys" in response


def test_only_loopback_is_served_without_keys(tmp_path):
    with Processes({"PERDURE_DB": str(tmp_path / "swf.db")}) as processes:
        process = processes.start("swf", "--host", "0.0.0.0", "--port", 0)
        assert process.wait() == 1
        assert "PERDURE_SWF_KEYS" in process.log
    assert not list(tmp_path.iterdir())


def test_no_file_is_created_unless_it_is_named(tmp_path):
    with Processes({}, cwd=tmp_path) as processes:
        process = processes.start("swf", "--port", 0)
        assert process.wait() == 1
        assert "--db" in process.log
    assert not list(tmp_path.iterdir())


def test_an_empty_poll_has_no_token(endpoint_with_keys):
    swf = Domain(connect(endpoint_with_keys.url, "second", "other"))
    for poll in swf.poll_for_activity_task, swf.poll_for_decision_task:
        response = poll(taskList=ACTIVITY_LIST)
        assert response["startedEventId"] == 0
        assert "taskToken" not in response


def test_with_keys_a_request_needs_one_of_them(endpoint_with_keys, http):
    def list_domains(key, secret):
        return connect(endpoint_with_keys.url, key, secret).list_domains(
            registrationStatus="REGISTERED"
        )

    assert "domainInfos" in list_domains("first", "s3cret/+=")
    assert catch_fault(list_domains, "first", "other")[0] == "InvalidSignatureException"
    assert catch_fault(list_domains, "third", "other")[0] == "UnrecognizedClientException"
    unsigned = http.post(
        endpoint_with_keys.url, content=LIST_DOMAINS_BODY, headers={"X-Amz-Target": "ListDomains"}
    )
    assert get_fault_code(unsigned) == "MissingAuthenticationTokenException"
    assert "s3cret" not in endpoint_with_keys.process.log


def test_a_signature_covers_the_operation_the_body_and_the_time(
    endpoint_with_keys, http, monkeypatch
):
    def send_signed(signed_headers, changed_headers=(), body=LIST_DOMAINS_BODY):
        request = AWSRequest("POST", endpoint_with_keys.url, signed_headers, LIST_DOMAINS_BODY)
        SigV4Auth(Credentials("second", "other"), "swf", "eu-west-1").add_auth(request)
        return http.post(
            endpoint_with_keys.url,
            content=body,
            headers={**request.headers, **dict(changed_headers)},
        )

    target = {"X-Amz-Target": "SimpleWorkflowService.ListDomains"}
    assert send_signed(target).status_code == 200
    assert get_fault_code(send_signed({}, target)) == "IncompleteSignatureException"
    for response in (
        send_signed(target, {"X-Amz-Target": "SimpleWorkflowService.DeprecateDomain"}),
        send_signed(target, body=LIST_DOMAINS_BODY + b" "),
        send_signed({**target, "X-Amz-Content-SHA256": "UNSIGNED-PAYLOAD"}),
    ):
        assert get_fault_code(response) == "InvalidSignatureException"
    earlier = datetime.now(UTC) - timedelta(minutes=20)
    monkeypatch.setattr("botocore.auth.get_current_datetime", lambda: earlier)
    assert send_signed(target).json()["message"].startswith("Signature expired")


def test_parse_keys_ignores_whitespace_and_keeps_secrets_out_of_errors():
    assert parse_access_keys("\ufeffa:1,\r\n b:2:3\r\n") == {"a": "1", "b": "2:3"}
    for text in "hunter2", "a:", ":hunter2", "a:1,a:hunter2", ",":
        with pytest.raises(SettingsError, match="PERDURE_SWF_KEYS") as raised:
            parse_access_keys(text)
        assert "hunter2" not in str(raised.value)
