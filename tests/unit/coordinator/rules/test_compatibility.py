"""A task moves to a build that can use all of it, waits for one, or stays where it is."""

import pytest

from perdure.shared.builds.gap_analysis import DETAILS_LABEL, build_ranking, select_builds
from perdure.shared.builds.known_builds import BuildEntry, ClientSignature
from perdure.shared.protocol.builds import (
    Compatibility,
    Gap,
    GapPolicy,
    Manifest,
    SignatureKey,
    SignatureManifest,
)
from perdure.shared.protocol.decisions import StartTimer
from perdure.shared.protocol.messages import (
    AttemptResult,
    DecisionTaskFailure,
    DecisionTaskResult,
    QueryTaskReturned,
)
from perdure.shared.protocol.requests import ErrorCode, Query, Signal, Update
from perdure.shared.protocol.state import ActivityState
from perdure.shared.protocol.value_types import Status
from tests.unit.coordinator.rules.builder import FAILURE, WORKFLOW_ID, start_idle_run, start_run

OLD, NEW, LATER = "old/0", "new/0", "later/0"
CURRENCY = Gap("field", "order", "currency", "Payment", "JPY")
SCHEMA = '{"prefixItems":[{"title":"cents","type":"integer"}],"minItems":1,"maxItems":1}'


def build_manifest(is_extended):
    """The extended code has the field `currency`, a second parameter, and three handlers."""
    fields = {"cents": "", "currency": "USD"} if is_extended else {"cents": ""}
    parameters = ("0", "1")[: 1 + is_extended]
    signature = SignatureManifest(str(is_extended), parameters, {"Payment": fields})
    signatures = dict.fromkeys(
        [SignatureKey("workflow", "order"), SignatureKey("activity", "send")], signature
    )
    for kind in ("signal", "query", "update") if is_extended else ():
        signatures[SignatureKey(kind, "add", "", "order")] = SignatureManifest("add", schema=SCHEMA)
    return Manifest(signatures)


def announce_builds(builder, *builds, live=None):
    """Only `NEW` has the extended code. A key such as "rollback/old" has the code of "old"."""
    entries = [
        BuildEntry(key, key.partition("/")[2].strip("0") or key[:-2], key, role)
        for key in builds
        for role in ("decider", "worker")
    ]
    manifests = {key: build_manifest(key == NEW) for key in builds}
    builder.context.builds.replace_builds([], entries, manifests)
    builder.live_builds = list(builds if live is None else live)
    return builder


def report_result(builder, build, *gaps):
    task_token = builder.dispatch_decision_task().task_token
    decisions = [StartTimer("timer", 1_000)]
    return builder.apply(DecisionTaskResult(task_token, decisions, build=build, gaps=gaps))


def report_failure(builder, build, *gaps):
    task_token = builder.dispatch_decision_task().task_token
    return builder.apply(DecisionTaskFailure(task_token, FAILURE, build, gaps))


def list_eligible_builds(builder, task):
    assert task.queued_ms
    return select_builds(build_ranking(task.build_results), builder.live_builds)


def test_the_build_is_recorded_only_when_it_changes():
    builder, recorded = start_run(), []
    for index, build in enumerate([OLD, OLD, NEW]):
        task_token = builder.dispatch_decision_task().task_token
        recorded.append(
            builder.apply(DecisionTaskResult(task_token, [], build=build)).events[0].build
        )
        builder.apply(Signal(f"signal {index}", WORKFLOW_ID, "add"))
    assert recorded == [OLD, None, NEW]


@pytest.mark.parametrize("live", [[OLD, NEW, ""], [OLD, ""]])
@pytest.mark.parametrize(
    "gap",
    [
        CURRENCY,
        Gap("parameter", "order", "1"),
        Gap("arguments", "order"),
        Gap("signal", "add"),
        Gap("patch", "discount", class_name=NEW),
    ],
    ids=lambda gap: gap.kind,
)
@pytest.mark.parametrize("report", [report_result, report_failure])
def test_what_only_a_newer_build_knows_waits_for_that_build(report, gap, live):
    builder = announce_builds(start_run(), OLD, NEW, live=live)
    assert report(builder, OLD, gap).events == []
    task = builder.state.decision_task
    assert list_eligible_builds(builder, task) == [NEW] * (NEW in live)
    assert (builder.state.run.status, task.failure_count) == (Status.RUNNING, 0)


@pytest.mark.parametrize(
    "gap",
    [
        Gap("field", "order", "currency", "Payment", "USD"),  # equals the default
        Gap("field", "order", "comment", "Payment", "text"),  # no build has it
        Gap("signal", "subtract"),
    ],
)
def test_a_gap_that_no_build_would_fill_costs_no_second_dispatch(gap):
    builder = announce_builds(start_run(), OLD, NEW)
    assert "TimerStarted" in report_result(builder, OLD, gap).event_types


def test_a_removed_field_is_dropped_only_if_no_live_build_has_it():
    builder = announce_builds(start_run(), NEW, LATER)
    assert report_result(builder, LATER, CURRENCY).events == []
    assert list_eligible_builds(builder, builder.state.decision_task) == [NEW]
    builder.live_builds = [LATER]
    assert list_eligible_builds(builder, builder.state.decision_task) == [LATER]
    assert "TimerStarted" in report_result(builder, LATER, CURRENCY).event_types


def test_old_code_under_a_new_id_has_not_removed_a_field():
    builder = announce_builds(start_run(), OLD, NEW, "rollback/old", live=["rollback/old"])
    assert report_result(builder, "rollback/old", CURRENCY).events == []


def test_a_task_that_waits_for_a_field_keeps_waiting_after_a_hotfix_without_it():
    builder = announce_builds(start_run(), OLD, NEW, live=[OLD])
    report_result(builder, OLD, CURRENCY)
    announce_builds(builder, OLD, NEW, LATER, live=[LATER])
    assert report_result(builder, LATER, CURRENCY).events == []


def test_a_field_that_only_a_client_knows_waits_for_a_build():
    builder = announce_builds(start_run(), OLD)
    signature = build_manifest(True).signatures[SignatureKey("workflow", "order")]
    builder.context.builds.client_signatures["workflow", "order"] = [ClientSignature(0, signature)]
    assert report_result(builder, OLD, CURRENCY).events == []


@pytest.mark.parametrize(("changed", "is_accepted"), [("", True), ("price", False)])
def test_a_later_build_may_delete_a_patch_unless_the_state_changes(changed, is_accepted):
    builder = announce_builds(start_run(), NEW, LATER, live=[LATER])
    effects = report_result(builder, LATER, Gap("patch", "discount", changed, NEW))
    assert bool(effects.events) is is_accepted


def test_a_forbidden_field_that_no_build_had_is_decided_again_strictly():
    builder = announce_builds(start_run(), OLD)
    gap = Gap("field", "order", "curency", "Payment", "JPY", is_forbidden=True)
    assert report_result(builder, OLD, gap).events == []
    assert [
        build_result.compatibility for build_result in builder.state.decision_task.build_results
    ] == [Compatibility.INVALID]
    assert "TimerStarted" in report_result(builder, OLD, gap).event_types


def test_a_run_is_stuck_only_after_every_live_build_has_failed():
    builder = announce_builds(start_run(), OLD, NEW)
    report_failure(builder, NEW)
    task = builder.state.decision_task
    assert (builder.state.run.status, list_eligible_builds(builder, task)) == (
        Status.RUNNING,
        [OLD],
    )
    report_failure(builder, OLD)
    assert (builder.state.run.status, task.failure_count, task.build_results) == (
        Status.STUCK,
        1,
        (),
    )


def test_an_update_that_no_live_build_can_use_is_rejected_and_does_not_block_the_run():
    builder = announce_builds(start_idle_run(), OLD, NEW, live=[OLD])
    builder.apply(Update("update", WORKFLOW_ID, "add"))
    reply = report_result(builder, OLD, CURRENCY).reply
    assert reply.error_code is ErrorCode.REJECTED
    assert reply.failure.message == "build old does not know the field Payment.currency in order"
    assert list_eligible_builds(builder, builder.state.decision_task) == [OLD]


@pytest.mark.parametrize(
    ("gap", "build_result"),
    [(Gap("query", "add"), Compatibility.DEGRADED), (CURRENCY, Compatibility.INCOMPATIBLE)],
)
def test_a_returned_query_is_dispatched_again_with_its_result(gap, build_result):
    builder = announce_builds(start_idle_run(), OLD, NEW)
    builder.apply(Query("query", WORKFLOW_ID, "add"))
    builder.apply(QueryTaskReturned(builder.context.query_tasks.pop(), OLD, (gap,), False))
    [task] = builder.context.query_tasks
    assert [(entry.build, entry.compatibility) for entry in task.build_results] == [
        (OLD, build_result)
    ]
    assert task.gap_policy is GapPolicy.STRICT


@pytest.mark.parametrize("idempotent", [True, False])
def test_an_incompatible_attempt_is_queued_again_and_not_counted(idempotent):
    builder = announce_builds(start_run(), OLD, NEW)
    task = builder.schedule_activity(idempotent=idempotent)
    task_token = builder.dispatch_activity(task)
    builder.apply(AttemptResult(task_token, "incompatible", 0, build=OLD, gaps=(CURRENCY,)))
    assert (task.state, task.attempt, task.failure_count) == (ActivityState.QUEUED, 1, 0)
    assert list_eligible_builds(builder, task) == [NEW]


@pytest.mark.parametrize(("currency", "eligible"), [("JPY", [NEW]), ("USD", [OLD, NEW])])
def test_a_gap_in_heartbeat_details_applies_to_one_attempt(currency, eligible):
    builder = announce_builds(start_run(), OLD, NEW)
    task, gap = (
        builder.schedule_activity(),
        Gap("field", DETAILS_LABEL, "currency", "Payment", currency),
    )
    task_token = builder.dispatch_activity(task)
    builder.apply(AttemptResult(task_token, "incompatible", 0, build=OLD, gaps=(gap,)))
    assert list_eligible_builds(builder, task) == eligible
    builder.apply(AttemptResult(builder.dispatch_activity(task), "failed", 0, "{}", FAILURE))
    assert (task.attempt, task.build_results) == (2, ())


@pytest.mark.parametrize(
    ("builds", "live", "payload", "error"),
    [
        ([OLD, NEW], [OLD], "[1]", None),  # the newest build may come back
        ([NEW, LATER], [NEW, LATER], "[1]", None),
        ([NEW, LATER], [LATER], "[1]", "order has no signal 'add' (it has: none)"),
        ([OLD], [OLD, ""], "[1]", None),  # a decider of release 0.1.0 may have it
        ([NEW], [NEW], '["one"]', "argument cents of add should be an integer; got 'one'"),
        ([NEW], [NEW], "~codec:unreadable", None),
    ],
)
def test_a_signal_that_no_current_build_handles_is_rejected(builds, live, payload, error):
    builder = announce_builds(start_idle_run(), *builds, live=live)
    effects = builder.apply(Signal("signal", WORKFLOW_ID, "add", payload))
    assert (effects.reply.failure and effects.reply.failure.message) == error
    assert bool(effects.events) is (error is None)
