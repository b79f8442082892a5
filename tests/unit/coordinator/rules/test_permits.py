from perdure.shared.protocol.messages import AttemptProgress, AttemptResult, TaskRejected
from perdure.shared.protocol.requests import GrantPermit, Pause, ReleasePermit, Terminate
from perdure.shared.protocol.state import ActivityState
from perdure.shared.protocol.value_types import LimitPolicy
from tests.unit.coordinator.rules.builder import start_run

LIMITER_ID = "\0key"


def request_permit(**limit):
    builder = start_run()
    task = builder.schedule_activity(limit=LimitPolicy("key", concurrency=1, **limit))
    return builder, task, GrantPermit("grant", "w", task.permit_id, task.key)


def list_releases(effects):
    releases = [request for request in effects.requests if type(request) is ReleasePermit]
    assert all(release.workflow_id == LIMITER_ID for release in releases)
    return [(release.attempt_started, release.attempt_ended) for release in releases]


def test_a_limited_activity_is_enqueued_once_after_its_grant():
    builder, task, grant = request_permit()
    assert task.state is ActivityState.AWAITING_PERMIT
    assert list(builder.state.outbox.entries) == [LIMITER_ID]
    assert builder.apply(grant, grant).enqueued_tasks == [task]


def test_a_rate_limiter_is_notified_of_both_the_start_and_the_end():
    builder, task, grant = request_permit(rate=1)
    builder.apply(grant)
    task_token = builder.dispatch_activity(task)
    assert list_releases(builder.apply(AttemptProgress(task_token, 0))) == [(True, False)]
    assert list_releases(builder.apply(AttemptResult(task_token, "completed", 0))) == [(True, True)]


def test_a_grant_that_arrives_after_a_pause_is_released():
    builder, task, grant = request_permit()
    assert list_releases(builder.apply(Pause("pause", "w"))) == [(False, True)]
    assert list_releases(builder.apply(grant, sender=LIMITER_ID)) == [(False, True)]
    assert task.state is ActivityState.READY


def test_a_requeued_attempt_keeps_its_permit_unless_the_run_is_paused():
    builder, task, grant = request_permit()
    builder.apply(grant)
    assert builder.apply(TaskRejected(builder.dispatch_activity(task))).requests == []
    report = TaskRejected(builder.dispatch_activity(task))
    assert list_releases(builder.apply(Pause("pause", "w"), report)) == [(False, True)]


def test_an_abandoned_attempt_holds_its_permit_until_it_ends():
    builder, task, grant = request_permit()
    builder.apply(grant)
    task_token = builder.dispatch_activity(task)
    assert builder.apply(Terminate("terminate", "w"), grant).requests == []
    assert list_releases(builder.apply(AttemptResult(task_token, "cancelled", 0))) == [(True, True)]
