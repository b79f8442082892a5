"""Moves a task to another build when the build that received it cannot use all of it."""

from msgspec.structs import replace

from perdure.coordinator.rules import queries, updates
from perdure.coordinator.state import decision_transitions
from perdure.coordinator.state.mutable_state import MutableState
from perdure.shared.builds import gap_analysis
from perdure.shared.protocol.builds import RANKS, Compatibility, CompatibilityResult, GapPolicy
from perdure.shared.protocol.messages import (
    AttemptResult,
    DecisionTaskFailure,
    DecisionTaskResult,
    QueryTask,
    QueryTaskReturned,
)
from perdure.shared.protocol.requests import ErrorCode, Reply
from perdure.shared.protocol.state import OpenActivity, OpenDecision
from perdure.shared.protocol.value_types import FailureInfo


def record_attempt_gaps(state: MutableState, task: OpenActivity, report: AttemptResult) -> None:
    """The activity was not called, so the caller queues the same attempt again."""
    build_result = _analyze_report(state, task, report)
    state.set_build_results(task, gap_analysis.add_result(task.build_results, build_result))


def reroute_decision_task(
    state: MutableState, task: OpenDecision, report: DecisionTaskResult | DecisionTaskFailure
) -> bool:
    """Queues the task again and returns True, unless `report` is the best that a build can give.

    A decider finishes the task despite its gaps, so a harmless gap costs no second dispatch.
    """
    build_result = _analyze_report(state, task, report)
    is_incompatible = build_result.compatibility is Compatibility.INCOMPATIBLE
    # The cause may be an update, which is not stored and must not keep the run waiting.
    stored = (
        replace(build_result, compatibility=Compatibility.FAILED)
        if is_incompatible and task.has_updates
        else build_result
    )
    task_results = gap_analysis.add_result(task.build_results, stored)
    live_builds = state.context.list_live_builds(state.decision_route)
    candidates = gap_analysis.select_builds(gap_analysis.build_ranking(task_results), live_builds)
    has_better_build = (
        RANKS[build_result.compatibility] and candidates and report.build not in candidates
    )
    if is_incompatible and task.has_updates and not has_better_build:
        failure = FailureInfo(queries.INCOMPATIBLE_BUILD, gap_analysis.format_result(build_result))
        for update in state.dispatched_updates:
            updates.reject_update(state, update.request_id, ErrorCode.REJECTED, failure)
        task_results = ()
    elif not (
        has_better_build
        or is_incompatible
        or _has_dropped_invalid_field(task, report, task_results)
    ):
        return False
    state.set_build_results(task, task_results)
    decision_transitions.requeue_task(state, task)
    queries.dispatch_ready_queries(state)
    return True


def reroute_query(state: MutableState, report: QueryTaskReturned) -> None:
    """A build that is selected a second time replies with whatever answer or error it has."""
    if report.needs_decision:
        queries.repeat_after_decision(state, report.task)
        return
    task, known = report.task, state.context.builds
    route, build = task.workflow.get_route(), report.build
    build_result = gap_analysis.analyze_report(
        known, route, build, report.gaps, (), report.has_failed
    )
    build_results = gap_analysis.add_result(task.build_results, build_result)
    task = replace(task, build_results=build_results, may_request_decision=False)
    state.context.query_tasks.append(task)


def reject_query(task: QueryTask) -> Reply:
    return queries.reject_as_incompatible(task.query.request_id, task.run_id, task.build_results)


def _has_dropped_invalid_field(
    task: OpenDecision,
    report: DecisionTaskResult | DecisionTaskFailure,
    new_results: tuple[CompatibilityResult, ...],
) -> bool:
    """A field that its class forbids and that no build had is an error, so the task is redone."""
    old, new = (
        gap_analysis.get_gap_policy(v, report.build) for v in (task.build_results, new_results)
    )
    return new is GapPolicy.STRICT is not old and any(gap.is_forbidden for gap in report.gaps)


def _analyze_report(
    state: MutableState,
    task: OpenDecision | OpenActivity,
    report: DecisionTaskResult | DecisionTaskFailure | AttemptResult,
) -> CompatibilityResult:
    known, route = state.context.builds, state.get_route(task)
    has_failed = type(report) is DecisionTaskFailure
    return gap_analysis.analyze_report(
        known, route, report.build, report.gaps, task.build_results, has_failed
    )
