"""One checker for each invariant. A checker takes a `Snapshot` and describes each violation."""

import json
from collections import Counter, defaultdict
from contextlib import closing
from enum import StrEnum, auto
from functools import cache
from itertools import accumulate
from typing import NamedTuple

from perdure.decider.errors import DecisionTaskError
from perdure.decider.replay.replayer import Replay
from perdure.graphs.runner import build_graph_workflow
from perdure.schedules import runner
from perdure.shared.definitions.app import App
from perdure.shared.payloads.payload_processor import PayloadProcessor
from perdure.shared.protocol import events
from perdure.shared.protocol.builds import get_build_id
from perdure.shared.protocol.search_indexes import list_index_entries
from perdure.shared.protocol.value_types import OPEN_STATUSES, Status
from tests.support.checkers import app, histories, streams
from tests.support.checkers.operation_log import OperationType
from tests.support.checkers.snapshot import SEARCH_INDEX_KEYS
from tests.support.releases import RELEASES


class Invariant(StrEnum):
    DURABLE = auto()
    ONE_HISTORY = auto()
    COMMIT_FIRST = auto()
    ONCE = auto()
    FINAL = auto()
    AT_MOST_ONCE = auto()
    NO_OVERLAP = auto()
    LIVE = auto()
    ON_TIME = auto()
    STATELESS = auto()
    CONTAINED = auto()
    LOSSLESS = auto()
    STREAMS = auto()
    WATCHES = auto()  # only the simulation checks it


class Violation(NamedTuple):
    invariant: str
    detail: str


@cache
def build_app(*extra_apps):
    """Includes the built-in workflows, as a decider's app does."""
    return App(App(app, streams, *extra_apps), build_graph_workflow(App(app)), runner)


def check_durable(snapshot):
    """Everything that was acknowledged to a client is in the store."""
    for start in _list_operations(snapshot, OperationType.START_ACKNOWLEDGED):
        if snapshot.find_run(start.workflow_id, start.key) is None:
            yield f"run {start.key} of {start.workflow_id} was acknowledged, but is not stored"
    yield from _find_missing_messages(snapshot, OperationType.MESSAGE_ACKNOWLEDGED)
    for outcome in _list_operations(snapshot, OperationType.OUTCOME_RECEIVED):
        statuses = [run.status for run in snapshot.runs.get(outcome.workflow_id, ())]
        if outcome.value not in statuses:
            yield f"{outcome.workflow_id} was reported as {outcome.value}, but has {statuses}"


def check_one_history(snapshot):
    """A history is gapless and append-only, with one writer and one closing event.

    The status and search indexes also agree with the runs.
    """
    for run in snapshot.iter_runs():
        for error in histories.find_structure_errors(run, snapshot.decode_history(run)):
            yield f"{_format_run(run)} {error}"
        if run.continued_as and not snapshot.find_run(run.workflow_id, run.continued_as):
            yield f"{_format_run(run)} continued as run {run.continued_as}, which does not exist"
    for runs in snapshot.runs.values():
        for run in runs[:-1]:
            if run.status in OPEN_STATUSES:
                yield f"{_format_run(run)} is open, but is not its workflow's latest run"
    stored_runs = {(run.status, run.workflow_id, run.run_id) for run in snapshot.iter_runs()}
    for entry in sorted(stored_runs ^ snapshot.indexed_runs):
        yield f"the status indexes and the stored runs disagree about {entry}"
    entries = (entry for run in snapshot.iter_runs() for entry in list_index_entries(run))
    expected_entries = {entry for entry in entries if entry[0] in SEARCH_INDEX_KEYS}
    for entry in sorted(expected_entries ^ snapshot.search_entries):
        yield f"the search indexes and the stored runs disagree about {entry}"


def check_commit_first(snapshot):
    """No worker or client observed state that the store does not hold."""
    scheduled_names = {
        f"{run.run_id}-{event.id}": event.activity.name
        for run in snapshot.iter_runs()
        for event in histories.drop_copied_events(snapshot.decode_history(run))
        if type(event) is events.ActivityTaskScheduled
    }
    for attempt in _list_operations(snapshot, OperationType.ATTEMPT_STARTED):
        if scheduled_names.get(attempt.key) != (name := attempt.value[0]):
            yield f"{attempt.workflow_id} ran {name} as {attempt.key}, which no history schedules"
    for read in _list_operations(snapshot, OperationType.EVENT_READ):
        run = snapshot.find_run(read.workflow_id, read.key)
        history = snapshot.decode_history(run) if run else []
        if read.value not in [[event.id, event.type, event.time_ms] for event in history]:
            yield f"a client read the event {read.value} of {read.workflow_id}, which is not stored"
    yield from _find_missing_messages(snapshot, OperationType.MESSAGE_READ)


def check_once(snapshot):
    """Each start, signal, update, decision and result takes effect once, in its sender's order."""
    requests = _list_operations(snapshot, OperationType.START_REQUESTED)
    for id, request_count in Counter(request.workflow_id for request in requests).items():
        runs = snapshot.runs.get(id, ())
        start_count = sum(not (run.continued_from or run.forked_from) for run in runs)
        if start_count > request_count:
            yield f"{id} was started {start_count} times by {request_count} requests"
    finished_attempts = {
        (attempt.workflow_id, attempt.key, attempt.value)
        for attempt in snapshot.operations[OperationType.ATTEMPT_FINISHED]
    }
    for run in snapshot.iter_runs():
        history = snapshot.decode_history(run)
        for event in histories.find_duplicate_step_events(history):
            yield f"{_format_run(run)} has a duplicate {event.type}, at event {event.id}"
        for key, _, started_ms in _iter_accepted_attempts(run, history):
            if (run.workflow_id, key, started_ms) not in finished_attempts:
                yield f"{_format_run(run)} has a result for {key} that no attempt returned"
    for id in snapshot.runs:
        messages, numbers_by_sender = _get_mailbox_result(snapshot, id), defaultdict(list)
        for message in messages:
            sender, _, number = message.partition(":")
            numbers_by_sender[sender].append(int(number or 0))
        if any(numbers != sorted(set(numbers)) for numbers in numbers_by_sender.values()):
            yield f"{id} applied messages twice or out of order: {messages}"


def check_final(snapshot):
    """A request that was rejected never takes effect, and a deleted workflow stays deleted."""
    for rejection in snapshot.operations[OperationType.MESSAGE_REJECTED]:
        for run in snapshot.runs.get(rejection.workflow_id, ()):
            inputs = (getattr(event, "input", None) or "" for event in snapshot.decode_history(run))
            if any(json.dumps(rejection.key) in text for text in inputs):
                yield f"{_format_run(run)} has the message {rejection.key}, which was rejected"
    for deletion in snapshot.operations[OperationType.DELETION_ACKNOWLEDGED]:
        for run in snapshot.runs.get(deletion.workflow_id, ()):
            yield f"{_format_run(run)} exists, although its workflow was deleted"


def check_at_most_once(snapshot):
    """An activity that is not idempotent never starts twice."""
    start_counts = Counter(
        (attempt.workflow_id, attempt.key)
        for attempt in snapshot.operations[OperationType.ATTEMPT_STARTED]
        if attempt.value[0] == app.charge.name
    )
    for (id, key), start_count in start_counts.items():
        if start_count > 1:
            yield f"{id} started the activity {key} {start_count} times"


def check_no_overlap(snapshot):
    """No retry or compensation starts while an attempt runs, unless its worker was declared dead.

    Even then, no two attempts of a call have the same number.
    """
    boundaries = snapshot.operations[OperationType.ATTEMPT_BOUNDARY]
    reassigned = {entry.key for entry in snapshot.operations[OperationType.ATTEMPT_REASSIGNED]}
    exited = {boundary.value[0] for boundary in boundaries if boundary.value[1] is None}
    running_tokens, attempt_numbers = defaultdict(set), defaultdict(list)  # by resource, by call
    for boundary in boundaries:
        id, resource, (token, call_attempt) = boundary.workflow_id, boundary.key, boundary.value
        if call_attempt is None:
            running_tokens[resource].discard(token)
            continue
        *call, number = call_attempt
        earlier_numbers = attempt_numbers[*call]
        is_late = number < max(earlier_numbers, default=0) and token not in reassigned
        if is_late or number in earlier_numbers:
            yield f"{id} started attempt {number} on {resource!r} after attempts {earlier_numbers}"
        earlier_numbers.append(number)
        if token in reassigned:
            continue
        if running_tokens[resource]:
            yield f"{id} started attempt {number} on {resource!r} while another was using it"
        if token in exited:  # otherwise its worker was killed, at an unknown time
            running_tokens[resource].add(token)


def check_live(snapshot):
    """Every run has closed, and the store holds no pending work."""
    for run in snapshot.iter_runs():
        if run.status in OPEN_STATUSES:
            yield f"{_format_run(run)} is still {run.status}"
    yield from snapshot.leaks


def check_on_time(snapshot):
    """No timer fires twice or early, by the history's clock or by the operation log's."""
    for run in snapshot.iter_runs():
        history = snapshot.decode_history(run)
        timers = {event.id: event for event in history if type(event) is events.TimerStarted}
        for event in history:
            if type(event) is not events.TimerFired:
                continue
            timer = timers.pop(event.started_event_id, None)
            if timer is None:
                yield f"{_format_run(run)} has a timer that fired twice, at event {event.id}"
            elif event.time_ms < timer.time_ms + timer.start_to_fire_ms:
                yield f"{_format_run(run)} has a timer that fired early, at event {event.id}"
    for attempt in snapshot.operations[OperationType.ATTEMPT_STARTED]:
        _, _, earliest_ms = attempt.value
        if (early_ms := earliest_ms - attempt.time_ms) > snapshot.max_clock_skew_ms:
            yield f"{attempt.workflow_id} started the activity {attempt.key} {early_ms} ms early"


def check_stateless(snapshot):
    """A full replay of each history produces the decisions that the history records."""
    for run in snapshot.iter_runs():
        if run.workflow.activity is not None:  # a standalone task has no code to replay
            continue
        release = RELEASES.get(get_build_id(run.build or ""), RELEASES["2"])
        definitions = build_app(release, *snapshot.extra_apps).workflows
        definition = definitions[run.workflow.name, run.workflow.version]
        with closing(Replay(definition, PayloadProcessor(), quiet=True)) as replay:
            try:
                replay.feed_events(snapshot.decode_history(run))
                replay.flush()
            except DecisionTaskError as error:
                yield f"{_format_run(run)} does not replay: {error.to_failure_info().message}"


def check_contained(snapshot):
    """A faulty run or task affects no other, and no `Limit` is exceeded."""
    finish_times_ms = {
        (attempt.key, attempt.value): attempt.time_ms
        for attempt in snapshot.operations[OperationType.ATTEMPT_FINISHED]
    }
    intervals_by_limit = defaultdict(list)
    for run in snapshot.iter_runs():
        if run.status is Status.STUCK and run.workflow.name != "buggy":
            yield f"{_format_run(run)} is stuck"
        # Only accepted attempts count: an attempt loses its permit when its worker is declared
        # crashed, although it may still be running.
        for key, spec, started_ms in _iter_accepted_attempts(run, snapshot.decode_history(run)):
            if spec.limit is not None:
                finished_ms = finish_times_ms.get((key, started_ms), started_ms)
                intervals_by_limit[spec.limit].append((started_ms, finished_ms))
    for limit, intervals in intervals_by_limit.items():
        if limit.concurrency and (count := _count_max_overlap(intervals)) > limit.concurrency:
            yield f"{count} attempts ran concurrently, which exceeds {limit}"
        period_ms = max(0, limit.per_ms - snapshot.max_clock_skew_ms)
        periods = [(started_ms, started_ms + period_ms) for started_ms, _ in intervals]
        if limit.rate and (count := _count_max_overlap(periods)) > limit.rate:
            yield f"{count} attempts started in one period, which exceeds {limit}"


def check_lossless(snapshot):
    """No build has dropped an acknowledged signal, update, field or argument, or a patch."""
    for value in snapshot.operations[OperationType.VALUE_ACKNOWLEDGED]:
        if value.workflow_id not in snapshot.runs:
            yield f"{value.workflow_id} does not exist, but acknowledged {value.key!r}"
            continue
        run = snapshot.runs[value.workflow_id][-1]
        result = getattr(snapshot.decode_history(run)[-1], "result", None)
        if run.status not in OPEN_STATUSES and value.key not in json.loads(result or "[]"):
            yield f"{_format_run(run)} is {run.status} with {result}, which omits {value.key!r}"


CHECKERS = {
    Invariant.DURABLE: check_durable,
    Invariant.ONE_HISTORY: check_one_history,
    Invariant.COMMIT_FIRST: check_commit_first,
    Invariant.ONCE: check_once,
    Invariant.FINAL: check_final,
    Invariant.AT_MOST_ONCE: check_at_most_once,
    Invariant.NO_OVERLAP: check_no_overlap,
    Invariant.LIVE: check_live,
    Invariant.ON_TIME: check_on_time,
    Invariant.STATELESS: check_stateless,
    Invariant.CONTAINED: check_contained,
    Invariant.LOSSLESS: check_lossless,
    Invariant.STREAMS: streams.check_streams,
}


def check_invariants(snapshot, invariants=Invariant):
    """Returns the violations of `invariants`, including those that workloads recorded."""
    violations = [
        Violation(invariant, detail)
        for invariant in invariants
        if invariant in CHECKERS
        for detail in CHECKERS[invariant](snapshot)
    ]
    return violations + [
        Violation(operation.key, f"{operation.workflow_id}: {operation.value}")
        for operation in snapshot.operations[OperationType.VIOLATION]
        if Invariant(operation.key) in invariants
    ]


def _format_run(run):
    return f"{run.workflow_id} ({run.workflow.name}, run {run.run_id})"


def _list_operations(snapshot, operation_type):
    """Omits the operations on workflows that a workload deleted."""
    operations = snapshot.operations
    deleted_ids = {request.workflow_id for request in operations[OperationType.DELETION_REQUESTED]}
    return [
        operation
        for operation in operations[operation_type]
        if operation.workflow_id not in deleted_ids
    ]


def _get_mailbox_result(snapshot, id):
    """Returns no messages unless the latest run of `id` is a completed `Mailbox`."""
    for run in snapshot.runs.get(id, ())[-1:]:
        if run.workflow.name == "Mailbox" and run.status is Status.COMPLETED:
            return json.loads(getattr(snapshot.decode_history(run)[-1], "result", "[]"))
    return []


def _find_missing_messages(snapshot, operation_type):
    expected_by_id = defaultdict(set)
    for operation in snapshot.operations[operation_type]:
        expected_by_id[operation.workflow_id].add(operation.key)
    for id, expected in expected_by_id.items():
        is_final = id not in snapshot.runs or snapshot.runs[id][-1].status is Status.COMPLETED
        if is_final and (missing := expected.difference(_get_mailbox_result(snapshot, id))):
            yield f"the result of {id} omits {sorted(missing)}, recorded as {operation_type}"


def _iter_accepted_attempts(run, history):
    """Yields the idempotency key, spec and start time of each attempt whose result `run` has."""
    if run.forked_from is not None:  # some of its results come from its source run
        return
    specs = {
        event.id: event.activity for event in history if type(event) is events.ActivityTaskScheduled
    }
    for event in history:
        if type(event) is events.ActivityTaskCompleted and event.scheduled_event_id in specs:
            result = json.loads(event.result)
            if isinstance(result, list):  # an app.AttemptResult
                scheduled_id = event.scheduled_event_id
                yield f"{run.run_id}-{scheduled_id}", specs[scheduled_id], result[1]


def _count_max_overlap(intervals):
    edges = sorted(edge for start, end in intervals for edge in ((start, 1), (end, -1)))
    return max(accumulate(delta for _, delta in edges))
