"""Queries. Each waits for the decision tasks scheduled before it, and then goes to a decider."""

from msgspec.structs import replace

from perdure.coordinator.rules import replies
from perdure.coordinator.rules.decision_scheduling import schedule_decision_task
from perdure.coordinator.state.mutable_state import MutableState
from perdure.shared.builds.gap_analysis import build_ranking, format_result, select_builds
from perdure.shared.protocol import limits
from perdure.shared.protocol.builds import CompatibilityResult
from perdure.shared.protocol.messages import QueryTask
from perdure.shared.protocol.requests import ErrorCode, Query, Reply
from perdure.shared.protocol.state import Run
from perdure.shared.protocol.value_types import FailureInfo, Status

INCOMPATIBLE_BUILD = "IncompatibleBuild"


def handle_query(state: MutableState, sender: str, query: Query) -> Reply | None:
    if _forward_to_past_run(state, sender, query):
        return None
    if not state.exists:
        return replies.reject_unless_open(state, query)
    rejection = replies.reject_if_unsupported(state, query, "queries")
    if rejection := rejection or replies.reject_if_task(state, query, "queries"):
        return rejection
    if len(state.queries) >= (limit := limits.MAX_PENDING_UPDATES):
        return replies.reject_over_limit(state, query, limit, "pending queries")
    required_event_id = 0
    if query.build is None and (task := state.decision_task):
        scheduled_event_id = 0 if task.speculative else task.scheduled_event_id
        required_event_id = task.next_scheduled_event_id or scheduled_event_id
    state.queries.setdefault(query.request_id, (sender, query, required_event_id))
    _dispatch_if_ready(state, query.request_id, required_event_id)
    return None


def repeat_after_decision(state: MutableState, task: QueryTask) -> None:
    """A run that cannot decide now, such as a closed one, is queried again as it is."""
    if state.run.run_id != task.run_id or state.run.status is not Status.RUNNING:
        state.context.query_tasks.append(replace(task, may_request_decision=False))
        return
    schedule_decision_task(state)
    if reply := handle_query(state, task.reply_to, task.query):
        state.send(task.reply_to, reply)


def dispatch_ready_queries(state: MutableState) -> None:
    for request_id, (_, _, required_event_id) in list(state.queries.items()):
        _dispatch_if_ready(state, request_id, required_event_id)


def move_queries_to_new_run(state: MutableState) -> None:
    """Makes each waiting query wait for the new run's first decision, unless it names a run."""
    for request_id, (sender, query, _) in list(state.queries.items()):
        if _forward_to_past_run(state, sender, query):
            del state.queries[request_id]
        else:
            state.queries[request_id] = sender, query, 1


def build_query_task(run: Run, sender: str, query: Query) -> QueryTask | Reply:
    if run.workflow.domain is None and run.previous_started_event_id:
        position = run.last_decision_nonce, run.previous_started_event_id, run.last_event_id
        return QueryTask(query, sender, run.run_id, run.workflow, *position)
    failure = FailureInfo("invalid", f"workflow {run.workflow_id!r} has not run any of its code")
    return Reply(query.request_id, run.run_id, error_code=ErrorCode.INVALID, failure=failure)


def reject_as_incompatible(
    request_id: str, run_id: str, build_results: tuple[CompatibilityResult, ...]
) -> Reply:
    reason = "; ".join(map(format_result, build_results)) or "the build has no decider"
    failure = FailureInfo(INCOMPATIBLE_BUILD, reason)
    return Reply(request_id, run_id, None, ErrorCode.REJECTED, failure)


def _dispatch_if_ready(state: MutableState, request_id: str, required_event_id: int) -> None:
    """Rejects a query that is behind a decision task which no live build can take."""
    if not _must_wait(state, required_event_id):
        _dispatch_query(state, request_id)
    elif (task := state.decision_task) and task.build_results:
        live_builds = state.context.list_live_builds(state.decision_route)
        if live_builds and not select_builds(build_ranking(task.build_results), live_builds):
            sender, _, _ = state.queries.pop(request_id)
            state.send(
                sender, reject_as_incompatible(request_id, state.run.run_id, task.build_results)
            )


def _forward_to_past_run(state: MutableState, sender: str, query: Query) -> bool:
    """Returns whether `query` names a run other than the latest, which must first be read."""
    is_past_run = query.run_id not in (None, state.run.run_id)
    if is_past_run:
        state.context.past_run_lookups.append((sender, query))
    return is_past_run


def _must_wait(state: MutableState, required_event_id: int) -> bool:
    run, task = state.run, state.decision_task
    if task is None or run.status is not Status.RUNNING or not state.can_start_tasks():
        return False
    is_delayed_start = task.not_before_ms and not task.started_event_id
    return not is_delayed_start and run.previous_started_event_id < required_event_id


def _dispatch_query(state: MutableState, request_id: str) -> None:
    sender, query, required_event_id = state.queries.pop(request_id)
    run = state.run
    if run.status is Status.STUCK and state.decision_task is not None:
        state.send(sender, replies.reject_as_stuck(state, request_id))
    elif isinstance(result := build_query_task(run, sender, query), QueryTask):
        # A query that has waited for a decision never waits for another.
        may_request = not required_event_id and query.build is None
        state.context.query_tasks.append(replace(result, may_request_decision=may_request))
    else:
        state.send(sender, result)
