import msgspec
import pytest

from perdure.coordinator.internal_messages import TaskLost
from perdure.coordinator.rules.attempts import OUTCOME_UNKNOWN
from perdure.shared.protocol.decisions import RequestCancelActivityTask
from perdure.shared.protocol.messages import (
    AttemptProgress,
    AttemptResult,
    CancelAttempt,
    ClaimGranted,
    ClaimRequest,
    TaskRejected,
)
from perdure.shared.protocol.requests import ErrorCode, ReportActivity, Signal
from perdure.shared.protocol.state import ActivityState, OpenActivity
from tests.unit.coordinator.rules.builder import start_run


def dispatch_activity(domain=None, is_poller=False, **options):
    builder = start_run(domain=domain)
    task = builder.schedule_activity(**options)
    return builder, task, builder.dispatch_activity(task, is_poller)


def test_a_result_closes_the_activity_once_and_is_acknowledged_each_time():
    builder, _, task_token = dispatch_activity()
    result = AttemptResult(task_token, "completed", 0, "7")
    effects = builder.apply(result)
    assert effects.event_types[:2] == ["ActivityTaskStarted", "ActivityTaskCompleted"]
    assert (effects.events[1].result, effects.result_acks) == ("7", [task_token.nonce])
    effects = builder.apply(result)
    assert (effects.events, effects.result_acks) == ([], [task_token.nonce])


def test_only_the_first_claim_is_granted():
    builder, task, task_token = dispatch_activity(idempotent=False)
    effects = builder.apply(*(ClaimRequest(task_token, claim_id) for claim_id in (1, 2, 1)))
    grant = ClaimGranted(task_token, 1, task.started_event_id)
    assert effects.messages == [grant, CancelAttempt(task_token), grant]
    assert effects.event_types == ["ActivityTaskStarted"]


def test_a_claim_after_a_cancel_request_is_denied():
    builder, _, task_token = dispatch_activity(idempotent=False)
    builder.apply(Signal("signal", "w", "go"))
    builder.apply_decisions(RequestCancelActivityTask("a"))
    assert builder.apply(ClaimRequest(task_token, 1)).messages == [CancelAttempt(task_token)]


def test_a_lost_task_gets_a_higher_attempt_number_even_if_no_start_was_reported():
    builder, task, task_token = dispatch_activity()
    effects, cancellation = (
        builder.apply(TaskLost(task_token)),
        CancelAttempt(task_token, "reassigned"),
    )
    assert (effects.enqueued_tasks, effects.messages) == ([task], [cancellation])
    assert (task.attempt, task.failure_count) == (2, 0)
    assert builder.apply(AttemptProgress(task_token, 0)).messages == [cancellation]


def test_a_crash_starts_a_new_attempt_with_the_last_heartbeat_and_no_failure():
    builder, task, task_token = dispatch_activity()
    builder.apply(AttemptProgress(task_token, 0, heartbeat=True, details="5"))
    assert builder.apply(TaskLost(task_token, member_crashed=True)).enqueued_tasks == [task]
    assert (task.attempt, task.failure_count, task.heartbeat_details) == (2, 0, "5")


def test_the_rejection_of_a_duplicate_leaves_the_started_original_running():
    builder, task, task_token = dispatch_activity()
    builder.apply(AttemptProgress(task_token, 0), TaskRejected(task_token))
    assert task.state is ActivityState.STARTED


def test_a_pollers_rejection_after_its_claim_requeues_the_task():
    builder, task, task_token = dispatch_activity("shop", is_poller=True, idempotent=False)
    effects = builder.apply(ClaimRequest(task_token, 1), TaskRejected(task_token))
    assert effects.enqueued_tasks == [task]


def test_a_task_whose_endpoint_is_lost_after_its_claim_ends_by_its_timeout():
    builder, _, task_token = dispatch_activity("shop", is_poller=True, timeout_ms=100)
    effects = builder.apply(ClaimRequest(task_token, 1), TaskLost(task_token, member_crashed=True))
    assert (effects.event_types, effects.enqueued_tasks) == (["ActivityTaskStarted"], [])
    assert builder.advance(101).event_types[0] == "ActivityTaskTimedOut"


def test_a_task_is_requeued_if_its_lost_endpoint_reports_that_no_poller_received_it():
    builder, task, task_token = dispatch_activity("shop", is_poller=True, idempotent=False)
    builder.apply(ClaimRequest(task_token, 1), TaskLost(task_token, member_crashed=True))
    assert builder.apply(AttemptResult(task_token, "cancelled", 0)).enqueued_tasks == [task]


@pytest.mark.parametrize("is_release_0_1_0_record", [False, True])
@pytest.mark.parametrize("is_poller", [False, True])
def test_after_a_reload_a_lost_claim_stays_open_only_for_a_poller(
    is_poller, is_release_0_1_0_record
):
    builder, task, task_token = dispatch_activity("shop", is_poller, idempotent=False)
    builder.apply(ClaimRequest(task_token, 1))
    if is_release_0_1_0_record:
        header = msgspec.msgpack.decode(builder.table["header"])
        [record] = header[1]
        del record[1 + OpenActivity.__struct_fields__.index("member_is_poller") :]
        record[record.index("worker")] = "swf-1" if is_poller else "worker-1"
        builder.table["header"] = msgspec.msgpack.encode(header)
    builder.reload_state()
    effects = builder.apply(TaskLost(task_token, member_crashed=True))
    if is_poller:
        assert builder.state.find_item(OpenActivity, "a").state is ActivityState.DEFERRED
    else:
        assert (effects.events[0].scheduled_event_id, effects.events[0].failure) == (
            task.key,
            OUTCOME_UNKNOWN,
        )


def test_a_deferred_attempt_survives_its_worker_and_completes_by_token():
    builder, task, task_token = dispatch_activity()
    builder.apply(AttemptResult(task_token, "deferred", 0), TaskLost(task_token, True))
    assert (task.state, builder.state.assigned_count) == (ActivityState.DEFERRED, 0)
    report = ReportActivity("report", "w", task_token, "completed", "7")
    assert builder.apply(report).events[0].result == "7"
    assert builder.apply(report).reply.error_code is None
    late_report = ReportActivity("late", "w", task_token, "completed")
    assert builder.apply(late_report).reply.error_code is ErrorCode.STALE_TASK_TOKEN


@pytest.mark.parametrize("domain", [None, "shop"])
def test_a_cancel_closes_a_deferred_attempt_unless_swf_delivers_it_by_heartbeat(domain):
    builder, _, task_token = dispatch_activity(domain)
    builder.apply(AttemptResult(task_token, "deferred", 0), Signal("signal", "w", "go"))
    builder.apply_decisions(RequestCancelActivityTask("a"))
    reply = builder.apply(ReportActivity("heartbeat", "w", task_token, "heartbeat")).reply
    expected = (None, True) if domain else (ErrorCode.STALE_TASK_TOKEN, False)
    assert (reply.error_code, reply.cancel_requested) == expected


def test_the_retry_of_an_attempt_that_a_client_failed_waits_until_its_function_exits():
    builder, task, task_token = dispatch_activity()
    effects = builder.apply(ReportActivity("report", "w", task_token, "failed"))
    assert CancelAttempt(task_token) in effects.messages
    assert builder.advance(60_000).enqueued_tasks == []
    assert builder.apply(AttemptResult(task_token, "deferred", 0)).enqueued_tasks == [task]
    assert task.attempt == 2
