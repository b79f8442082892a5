"""Builds a run's `Description`: its status and its pending operations."""

from datetime import datetime
from itertools import chain, islice

import msgspec

from perdure.shared.payloads.codec import to_plain
from perdure.shared.payloads.failures import summarize_failure
from perdure.shared.protocol import state
from perdure.shared.protocol.builds import get_build_id
from perdure.shared.protocol.state import AnyItem, OpenActivity, OpenDecision, Run
from perdure.shared.protocol.value_types import OPEN_STATUSES, Status
from perdure.starter import records
from perdure.starter.records import Description, PendingActivity, PendingChild, to_datetime
from perdure.starter.rpc.session import Session
from perdure.starter.visibility.cluster_status import ClusterStatus

MAX_WAIT_REASONS = 100


async def describe_run(session: Session, workflow_id: str, run_id: str | None) -> Description:
    run, items = await session.reader.get_state(workflow_id)
    is_archived = False
    if run is None or run_id not in (None, run.run_id):
        run, items = await session.run_repository.get_run(workflow_id, run_id), []
        is_archived = await session.reader.get_run(workflow_id, run.run_id) is None

    description = Description.from_run(run)
    description.archived = is_archived
    description.build_id = get_build_id(run.build or "") or None
    description.streams = list(run.streams or ())
    description.cancel_requested = run.cancel_requested
    description.rejected_signals = [records.RejectedSignal(*pair) for pair in run.rejected_signals]
    if run.status in OPEN_STATUSES:
        await _add_pending_items(session, description, run, items)
    else:
        outcome = await session.read_outcome(run)
        description.failure = outcome.failure
        description.result = None if outcome.result is None else to_plain(outcome.result)
    return description


async def _add_pending_items(
    session: Session, description: Description, run: Run, items: list[AnyItem]
) -> None:
    cluster = ClusterStatus(await session.rpc_client.request_status(optional=True))
    now_ms = session.rpc_client.runtime.now_ms()
    decision = permit = None
    for item in items:
        if isinstance(item, OpenActivity):
            # The input is not shown and may be a large blob, so it is dropped before decoding.
            item.scheduled_event = msgspec.structs.replace(item.scheduled_event, input=None)
            activity = await session.payload_processor.decode_payloads(item)
            description.activities.append(_describe_activity(activity, run, cluster, now_ms))
        elif isinstance(item, state.OpenTimer):
            timer = records.PendingTimer(item.timer_id, item.key, to_datetime(item.due_ms))
            description.timers.append(timer)
        elif isinstance(item, state.OpenChild):
            run_id, event_id = item.run_id or None, item.parent_ref.initiated_event_id
            child = PendingChild(item.workflow_id, run_id, item.name, event_id, item.close_policy)
            description.children.append(child)
        elif isinstance(item, state.OpenUpdate):
            description.updates.append(item.name)
        elif isinstance(item, state.RunPermit) and not (item.granted or item.due_ms):
            permit = item
        elif isinstance(item, OpenDecision):
            decision = await session.payload_processor.decode_payloads(item)
            if run.status is not Status.RUNNING:
                description.stuck = decision.latest_failure

    reasons = chain(
        [f"a permit of its limit {permit.limit.key!r}"] if permit else [],
        _list_run_reasons(description, run, None if permit else decision, cluster, now_ms),
        # Failing and unserved activities sort first, so that truncation does not hide them.
        map(_format_activity, sorted(description.activities, key=_is_healthy)),
        map(_format_timer, description.timers),
        map(_format_child, description.children),
    )
    description.waiting_for = list(islice(reasons, MAX_WAIT_REASONS)) or ["a signal or an update"]
    if not cluster.responses:
        description.waiting_for.insert(0, "a coordinator: none is running")


def _describe_activity(
    item: OpenActivity, run: Run, cluster: ClusterStatus, now_ms: int
) -> PendingActivity:
    spec, activity_state = item.scheduled_event.activity, _get_activity_state(item, now_ms)
    is_started = activity_state in ("running", "deferred")
    is_delayed = activity_state in ("delayed", "retrying")
    return PendingActivity(
        id=item.scheduled_event.activity_id,
        event_id=item.key,
        name=spec.name,
        version=spec.version,
        queue=spec.queue,
        state=activity_state,
        attempt=item.attempt,
        scheduled=item.scheduled_event.time,
        started=records.to_optional_datetime(item.started_ms) if is_started else None,
        next_attempt=to_datetime(item.not_before_ms) if is_delayed else None,
        worker=(cluster.get_member_name(item.member) or item.identity) if is_started else None,
        progress=item.progress,
        heartbeat=None if item.heartbeat_details is None else to_plain(item.heartbeat_details),
        last_failure=item.latest_failure,
        cancel_requested=bool(item.cancel_event_id),
        served=cluster.count_members(run.get_route(item)) > 0 if cluster.responses else None,
        incompatibility=None
        if item.nonce
        else cluster.explain_incompatibility(run.get_route(item), item.build_results),
    )


def _get_activity_state(item: OpenActivity, now_ms: int) -> records.ActivityState:
    if item.nonce:
        return "running" if item.member else "deferred"
    if item.not_before_ms > now_ms:
        return "retrying" if item.attempt > 1 else "delayed"
    needs_permit = item.scheduled_event.activity.limit and not item.permit_granted
    return "limited" if needs_permit else "queued"


def _list_run_reasons(
    description: Description,
    run: Run,
    decision: OpenDecision | None,
    cluster: ClusterStatus,
    now_ms: int,
) -> list[str]:
    failure = description.stuck
    reasons = ["resume: the run is paused"] if run.status is Status.PAUSED else []
    if failure is not None:
        reasons.append(f"fixed code: {summarize_failure(failure)}")
    reasons += [f"the handler of {name} to finish, before it ends" for name in run.awaited_handlers]
    if decision is None or run.status is Status.PAUSED:
        return reasons
    route = run.get_route(decision)
    if failure is None and decision.not_before_ms > now_ms:
        reasons.append(f"its delayed start, at {_format_time(to_datetime(decision.not_before_ms))}")
    elif cluster.responses and not decision.nonce and not cluster.count_members(route):
        reasons.append(f"a decision: no decider serves {route.name} on queue {route.queue}")
    elif not decision.nonce and (
        cause := cluster.explain_incompatibility(route, decision.build_results)
    ):
        reasons.append(f"another build: {cause}")
    elif failure is None:
        reasons.append("a decision")
    return reasons


def _is_healthy(activity: PendingActivity) -> bool:
    return activity.served is not False and not (activity.last_failure or activity.incompatibility)


def _format_activity(activity: PendingActivity) -> str:
    if activity.state == "running":
        progress = "" if activity.progress is None else f", {activity.progress:.0%} done"
        status = f"running on {activity.worker or 'a worker'}{progress}"
    elif activity.state == "deferred":
        status = "to be completed by token"
    elif activity.served is False:
        status = f"no worker serves this activity on queue {activity.queue}"
    elif activity.incompatibility:
        status = f"waiting for another build: {activity.incompatibility}"
    elif activity.next_attempt is not None:
        status = f"starts at {_format_time(activity.next_attempt)}"
    else:
        status = "waiting for a permit of its limit" if activity.state == "limited" else "queued"
    if activity.cancel_requested:
        status += "; cancel requested"
    if activity.last_failure:
        status += f"; last failure: {summarize_failure(activity.last_failure)}"
    attempt = f", attempt {activity.attempt}" if activity.attempt > 1 else ""
    return f"activity {activity.name}{attempt}: {status}"


def _format_timer(timer: records.PendingTimer) -> str:
    return f"timer {timer.id}, which fires at {_format_time(timer.fires)}"


def _format_child(child: PendingChild) -> str:
    return f"child {child.type} {child.id!r}" if child.on_parent_close else f"workflow {child.id!r}"


def _format_time(time: datetime) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC")
