from perdure.coordinator.internal_messages import LoadWorkflow
from perdure.shared.protocol.requests import AcquirePermit, GrantPermit, Pause, Resume, Terminate
from perdure.shared.protocol.value_types import LimitPolicy
from tests.unit.coordinator.rules.builder import StateBuilder, prefetch_fork, start_run

LIMIT = LimitPolicy("key", concurrency=1)


def grant_permit(builder):
    permit = builder.state.get_run_permit()
    grant = GrantPermit("grant", builder.state.workflow_id, permit.permit_id, permit.key)
    return builder.apply(grant, grant)


def test_a_run_is_enqueued_once_after_its_grant_and_not_by_a_resume():
    builder = start_run(limit=LIMIT)
    builder.apply(Pause("pause", "w"), Resume("resume", "w"))
    builder.reload_state()
    assert not builder.state.queued_count
    assert grant_permit(builder).enqueued_tasks == [builder.state.decision_task]
    [release] = builder.apply(Terminate("terminate", "w")).requests
    assert (release.attempt_started, release.attempt_ended) == (True, True)


def test_a_waiting_run_repeats_its_request_after_a_rollback():
    [request] = start_run(limit=LIMIT).apply(LoadWorkflow("w", check_dependencies=True)).requests
    assert type(request) is AcquirePermit


def test_a_fork_starts_its_copied_activity_only_with_its_own_permit():
    source, fork = start_run(limit=LIMIT), StateBuilder("fork")
    grant_permit(source)
    source.schedule_activity()
    assert (
        fork.apply(prefetch_fork(source, "fork", source.state.run.last_event_id)).enqueued_tasks
        == []
    )
    assert len(grant_permit(fork).enqueued_tasks) == 2
