"""Seeds in which every workload writes and reads a stream, and the mutations that they detect."""

import pytest

from perdure.activity_worker.reporting.stream_reporter import StreamReporter
from perdure.coordinator.rules import input_handlers
from perdure.coordinator.state import activity_transitions
from perdure.shared.protocol.messages import AppendToStreams, StreamAck
from perdure.starter.streams.reader import StreamReader
from tests.simulation.run import simulate_seed
from tests.simulation.test_seeds import send_before_commit
from tests.support.checkers import workloads
from tests.support.checkers.invariants import Invariant

SEED_COUNT = 15
MAX_SEEDS_PER_MUTATION = 100


@pytest.fixture(autouse=True)
def select_stream_workload(monkeypatch):
    monkeypatch.setattr(workloads, "WORKLOADS", [workloads.run_stream_workload])


def test_every_invariant_holds():
    results = map(simulate_seed, range(SEED_COUNT))
    assert {result.seed: result.violations for result in results if result.violations} == {}


def keep_failed_attempts(patch):
    def forget_attempt(state, task):
        task.streams = None

    patch(activity_transitions, "discard_attempt_items", forget_attempt)


def append_duplicate_batches(patch):
    handle_append = input_handlers._ACTIVITY_HANDLERS[AppendToStreams]

    def append_again(state, sender, report):
        task = state.items.get(report.task_token.task_key)
        written = getattr(task, "streams", None)
        if written and written.sequence_number == report.sequence_number:
            written.sequence_number -= 1
        handle_append(state, sender, report)

    handlers = input_handlers._ACTIVITY_HANDLERS | {AppendToStreams: append_again}
    patch(input_handlers, "_ACTIVITY_HANDLERS", handlers)


def send_results_before_items(patch):
    patch(StreamReporter, "withhold_result", lambda reporter, result: False)


def omit_resets(patch):
    async def count_nothing(*_):
        return 0

    patch(StreamReader, "_count_received_items", count_nothing)


@pytest.mark.parametrize(
    "apply_mutation",
    [
        keep_failed_attempts,
        append_duplicate_batches,
        send_results_before_items,
        omit_resets,
        send_before_commit(StreamAck),
    ],
)
def test_the_checker_detects_a_mutation(apply_mutation, monkeypatch):
    apply_mutation(monkeypatch.setattr)
    results = map(simulate_seed, range(MAX_SEEDS_PER_MUTATION))
    violations = (violation for result in results for violation in result.violations)
    assert any(violation.invariant == Invariant.STREAMS for violation in violations)
