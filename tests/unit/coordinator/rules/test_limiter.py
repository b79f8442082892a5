from perdure.coordinator.rules.limiter import grant_permits
from perdure.shared.protocol.requests import AcquirePermit, ReleasePermit
from perdure.shared.protocol.state import Permit
from perdure.shared.protocol.value_types import LimitPolicy
from tests.unit.coordinator.rules.builder import StateBuilder

LIMITER_ID = "\0key"


def acquire_permits(builder, permit_ids, sender="w", priority=0, **limit):
    for permit_id in permit_ids:
        request = AcquirePermit(
            "id", LIMITER_ID, permit_id, 5, LimitPolicy("key", **limit), priority
        )
        builder.apply(request, sender=sender)


def release_permit(builder, permit_id, has_started=True, has_ended=True):
    builder.apply(ReleasePermit("id", LIMITER_ID, permit_id, has_started, has_ended))


def take_grants(builder):
    grant_permits(builder.state)
    return [grant.permit_id for grant in builder.commit().requests]


def test_concurrency_holds_across_duplicate_requests_and_a_reload():
    builder = StateBuilder(LIMITER_ID)
    acquire_permits(builder, [1, 1, 2, 3, 4], concurrency=2)
    assert take_grants(builder) == [1, 2]
    builder.reload_state()
    assert take_grants(builder) == [1, 2]  # a run releases a permit that it does not know
    assert take_grants(builder) == []
    release_permit(builder, 1)
    release_permit(builder, 1)
    assert take_grants(builder) == [3]


def test_permits_are_granted_by_priority_and_then_round_robin():
    builder = StateBuilder(LIMITER_ID)
    acquire_permits(builder, [1, 2, 3], sender="large")
    acquire_permits(builder, [4], sender="small")
    acquire_permits(builder, [5], sender="urgent", priority=1)
    assert take_grants(builder) == [5, 1, 4, 2, 3]


def test_a_rate_token_returns_one_period_after_the_attempt_starts():
    builder = StateBuilder(LIMITER_ID)
    acquire_permits(builder, [1, 2], rate=1, per_ms=100)
    assert take_grants(builder) == [1]
    builder.advance(1_000)
    release_permit(builder, 1)
    builder.advance(100)
    assert take_grants(builder) == []
    builder.advance(1)
    assert take_grants(builder) == [2]
    assert builder.state.find_item(Permit, 1) is None


def test_a_permit_that_was_never_used_frees_its_token_and_its_queue_entry():
    builder = StateBuilder(LIMITER_ID)
    acquire_permits(builder, [1, 2, 3], rate=1)
    assert take_grants(builder) == [1]
    release_permit(builder, 2, has_started=False)
    release_permit(builder, 1, has_started=False)
    assert take_grants(builder) == [3]
