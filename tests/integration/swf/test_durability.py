"""Tasks after a poller disconnects or an endpoint exits, Perdure workers, and retention."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import perdure
from perdure.swf import retention
from perdure.swf.context import Context
from tests.integration.swf.support import (
    ACTIVITY_LIST,
    ALL_TIME,
    COMPLETE,
    Domain,
    Endpoint,
    build_decision,
    catch_fault,
    connect,
    get_last_attributes,
    list_event_types,
    schedule_activity,
)
from tests.support.managed_process import LOOPBACK
from tests.support.polling import wait_until_sync
from tests.support.processes import Processes


def open_poll(endpoint, swf):
    """Starts a poll for an activity task, and returns its socket for the caller to close."""
    body = json.dumps({"domain": swf.name, "taskList": ACTIVITY_LIST}).encode()
    connection = socket.create_connection((LOOPBACK, endpoint.port))
    connection.sendall(
        b"POST / HTTP/1.1\r\nHost: localhost\r\nX-Amz-Target: PollForActivityTask\r\n"
        b"Content-Length: %d\r\n\r\n%b" % (len(body), body)
    )
    return connection


def test_disconnected_pollers_receive_no_task(swf, endpoint):
    execution = swf.start()
    connections = [open_poll(endpoint, swf) for _ in range(20)]
    task = swf.poll_decision_task()
    for connection in connections:
        connection.close()
    swf.complete_decision_task(task, schedule_activity())
    swf.poll_activity_task(identity="connected")
    attributes = get_last_attributes(swf.get_history(execution), "ActivityTaskStarted")
    assert attributes["identity"] == "connected"


def test_each_task_goes_to_one_of_many_pollers(swf):
    execution = swf.start()
    with ThreadPoolExecutor(8) as pool:
        tasks = [pool.submit(swf.poll_activity_task) for _ in range(40)]
        swf.run_decision_task(*[schedule_activity(str(index)) for index in range(40)])
    assert sorted(int(task.result()["activityId"]) for task in tasks) == list(range(40))
    assert list_event_types(swf.get_history(execution)).count("ActivityTaskStarted") == 40


def test_tasks_and_tokens_survive_a_killed_endpoint(swf, cluster):
    killed_endpoint = Endpoint(cluster)
    killed_client = connect(killed_endpoint.url)
    execution = swf.start()
    swf.run_decision_task(schedule_activity("before-kill"))
    started_task = killed_client.poll_for_activity_task(domain=swf.name, taskList=ACTIVITY_LIST)
    swf.signal_workflow_execution(**execution, signalName="more")
    with open_poll(killed_endpoint, swf):
        task = killed_client.poll_for_decision_task(
            domain=swf.name, taskList={"name": "decisions"}, maximumPageSize=1
        )
        killed_client.count_pending_activity_tasks(domain=swf.name, taskList=ACTIVITY_LIST)
        killed_endpoint.process.kill()

    assert swf.poll_decision_task(nextPageToken=task["nextPageToken"])["events"][0]["eventId"] == 2
    swf.complete_decision_task(task, schedule_activity("after-kill"))
    assert swf.poll_activity_task()["activityId"] == "after-kill"
    swf.client.respond_activity_task_completed(taskToken=started_task["taskToken"], result="done")
    attributes = get_last_attributes(swf.run_decision_task(COMPLETE), "ActivityTaskCompleted")
    assert attributes["result"] == "done"


def test_an_endpoint_that_is_stopped_ends_its_polls(swf, cluster):
    stopped_endpoint = Endpoint(cluster, poll_seconds=600)
    with open_poll(stopped_endpoint, swf) as connection:
        connect(stopped_endpoint.url).count_pending_activity_tasks(
            domain=swf.name, taskList=ACTIVITY_LIST
        )
        assert stopped_endpoint.process.stop() == 0
        assert connection.makefile("rb").read().endswith(b'{"startedEventId":0}')


def test_a_perdure_worker_serves_an_swf_deciders_activities(swf, cluster):
    worker = cluster.start_worker(
        "tests.integration.swf.worker_app", "--queue", "native", "--log-level", "ERROR"
    )
    execution = swf.start()
    inputs = ["4", "[8, 2, {}]", '{"args": [9], "kwargs": {"by": 3}}', "[-1]", "[1, 0]"]
    swf.run_decision_task(
        *[
            schedule_activity(str(index), input=text, taskList={"name": "native"})
            for index, text in enumerate(inputs)
        ]
    )

    def get_outcomes():
        return {
            fields["scheduledEventId"] - 5: fields
            for event in swf.get_history(execution)
            for status in ("Completed", "Failed")
            if (fields := event.get(f"activityTask{status}EventAttributes"))
        }

    wait_until_sync(lambda: len(get_outcomes()) == len(inputs), "every activity")
    outcomes = get_outcomes()
    assert [outcomes[index]["result"] for index in range(3)] == ["8", "12", "12"]
    assert outcomes[3]["reason"] == "Declined: no negatives"
    assert json.loads(outcomes[3]["details"]) == {"details": {"value": -1}}
    assert outcomes[4]["reason"].startswith("ZeroDivisionError")
    assert "worker_app.py" in outcomes[4]["details"]
    event_types = [event["eventType"] for event in swf.get_history(execution)]
    assert event_types.count("ActivityTaskStarted") == len(inputs)  # also with a default factory
    assert worker.stop() == 0


def test_the_command_line_reads_and_terminates_swf_runs(swf, cluster):
    execution = swf.start("order-1", input="not JSON")
    workflow_id = f"swf:{swf.name}:order-1"
    commands = [cluster.start(name, workflow_id) for name in ("describe", "history")]
    assert [command.wait() for command in commands] == [0, 0]
    assert "running" in commands[0].log
    assert "not JSON" in commands[1].log
    assert cluster.start("pause", workflow_id).wait() == 1  # SWF has no event for it
    assert cluster.start("terminate", workflow_id).wait() == 0
    assert swf.get_execution_info(execution)["closeStatus"] == "TERMINATED"


def test_a_codec_hides_what_swf_clients_send_from_the_store(tmp_path):
    settings = {
        "PERDURE_DB": str(tmp_path / "swf.db"),
        "PERDURE_CODEC": "tests.integration.swf.worker_app:ReversingCodec",
    }
    with Processes(settings) as processes:
        swf = Domain(connect(Endpoint(processes).url))
        execution = swf.start(input="secret start")
        swf.run_decision_task(
            schedule_activity(input="secret input"), executionContext="secret context"
        )
        task = swf.poll_activity_task()
        failure = {"reason": "secret reason", "details": "secret details"}
        swf.client.respond_activity_task_failed(taskToken=task["taskToken"], **failure)
        events = swf.poll_decision_task()["events"]
        description = swf.describe_workflow_execution(execution=execution)
    assert task["input"] == "secret input"
    assert get_last_attributes(events, "WorkflowExecutionStarted")["input"] == "secret start"
    assert get_last_attributes(events, "ActivityTaskFailed").items() >= failure.items()
    assert description["latestExecutionContext"] == "secret context"
    stored = b"".join(path.read_bytes() for path in tmp_path.iterdir() if path.is_file())
    assert b"ActivityTaskFailed" in stored
    assert b"secret" not in stored


async def test_retention_is_per_domain_and_skips_open_runs(processes, service_env):
    processes.start_coordinator()
    client = connect(Endpoint(processes).url)
    short_domain, long_domain = Domain(client, retention="1"), Domain(client, retention="3")
    first_runs = [swf.start() for swf in (short_domain, long_domain)]
    for swf in short_domain, long_domain:
        swf.run_decision_task(build_decision("ContinueAsNewWorkflowExecution"))
        swf.run_decision_task(COMPLETE)
        swf.start(taskList={"name": "open"})
        swf.start("single")
        swf.run_decision_task(COMPLETE)

    settings = {name.removeprefix("PERDURE_").lower(): url for name, url in service_env.items()}
    async with perdure.connect(**settings) as perdure_client:
        now_ms = perdure_client.rpc_client.runtime.now_ms() + 2 * retention.DAY_MS
        await retention.delete_expired_runs(Context(perdure_client.session), now_ms)

    for swf, closed_count in (short_domain, 0), (long_domain, 3):
        assert (
            swf.count_closed_workflow_executions(startTimeFilter=ALL_TIME)["count"] == closed_count
        )
        assert swf.count_open_workflow_executions(startTimeFilter=ALL_TIME)["count"] == 1
    assert catch_fault(short_domain.get_history, first_runs[0])[0] == "UnknownResourceFault"
    assert long_domain.get_execution_info(first_runs[1])["closeStatus"] == "CONTINUED_AS_NEW"
