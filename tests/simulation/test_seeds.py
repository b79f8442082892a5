import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest

from perdure.activity_worker.attempt_manager import AttemptManager
from perdure.activity_worker.start_guard import StartGuard
from perdure.coordinator.cluster import leases
from perdure.coordinator.cluster.member_registry import MemberRegistry
from perdure.coordinator.rules import deduplication, dependencies, limiter
from perdure.coordinator.state.mutable_state import MutableState
from perdure.coordinator.state.semantics import Semantics
from perdure.shared.builds import gap_analysis
from perdure.shared.protocol.builds import Compatibility
from perdure.shared.protocol.messages import ActivityTask, DecisionTask, QueryTask
from perdure.shared.protocol.state import OpenTimer
from perdure.testing.contracts import StoreContract
from tests.simulation import run
from tests.simulation.run import simulate_seed
from tests.simulation.store import MemoryStore
from tests.support.checkers import app, workloads
from tests.support.checkers.invariants import Invariant

SEED_COUNT = 100
MAX_SEEDS_PER_MUTATION = 400


@pytest.mark.parametrize("first_seed", range(0, SEED_COUNT, 10))
def test_every_invariant_holds(first_seed):
    results = map(simulate_seed, range(first_seed, first_seed + 10))
    assert {result.seed: result.violations for result in results if result.violations} == {}


def test_a_seed_replays_exactly():
    seeds = range(8)
    digests = [simulate_seed(seed).digest for seed in seeds]
    assert len(set(digests)) == len(seeds)
    assert [simulate_seed(seed).digest for seed in reversed(seeds)] == digests[::-1]

    code = f"""
from {run.__name__} import simulate_seed
print(*(simulate_seed(seed).digest for seed in {seeds}))
"""
    for hash_seed in "1", "2":
        output = subprocess.check_output(
            [sys.executable, "-c", code],
            env=os.environ | {"PYTHONHASHSEED": hash_seed},
            cwd=Path(__file__).parents[2],
            text=True,
        )
        assert output.split() == digests


# Each mutation removes one safeguard.


def ignore_fences(patch):
    patch(MemoryStore, "has_expected_fence", lambda store, commit: True)


def disable_deduplication(patch):
    patch(MutableState, "save_reply", lambda state, reply, *_, **__: reply)


def omit_rejection_records(patch):
    save_reply = MutableState.save_reply

    def save_unless_rejection(state, reply, *args, **options):
        return reply if reply.error_code else save_reply(state, reply, *args, **options)

    patch(MutableState, "save_reply", save_unless_rejection)


def accept_expired_requests(patch):
    patch(deduplication, "is_expired", lambda state, tick: False)


def skip_claims(patch):
    patch(AttemptManager, "_claim_or_start", AttemptManager._start_attempt)


def apply_timeouts_immediately(patch):
    patch(Semantics, "awaits_stopped_attempts", False)


def ignore_attempts_of_closed_runs(patch):
    patch(MutableState, "has_awaited_attempts", lambda state: False)


def start_ended_tasks(patch):
    patch(StartGuard, "has_ended", lambda guard, nonce: False)


def send_before_commit(message_type):
    def apply_mutation(patch):
        send = MutableState.send

        def send_early(state, address, message):
            if type(message) is message_type:
                state.context.early_tasks.append((address, message))
            else:
                send(state, address, message)

        patch(MutableState, "send", send_early)

    apply_mutation.__name__ = f"send_{message_type.__name__}_before_commit"
    return apply_mutation


def lose_commits(patch):
    patch(run, "ROLLBACK_PROBABILITY", 1)
    patch(run, "INVARIANTS_AFTER_ROLLBACK", Invariant)


def disable_redispatch(patch):
    patch(MemberRegistry, "find_lost_tasks", lambda *_: [])


def skip_dependency_checks(patch):
    patch(run, "ROLLBACK_PROBABILITY", 1)
    patch(run, "PARTIAL_ROLLBACK_PROBABILITY", 1)
    patch(dependencies, "check_dependencies", lambda state: None)


def omit_rollback_log(patch):
    patch(run, "ROLLBACK_PROBABILITY", 1)
    patch(leases.logger, "error", lambda *_, **__: None)


def shorten_timers(patch):
    add_item = MutableState.add_item

    def add_with_earlier_deadline(state, item):
        item.due_ms -= 20 * (type(item) is OpenTimer)
        add_item(state, item)

    patch(MutableState, "add_item", add_with_earlier_deadline)


def make_workflows_nondeterministic(patch):
    call_numbers = itertools.count()
    patch(app, "int", lambda number: round(number) + next(call_numbers), raising=False)


def ignore_granted_permits(patch):
    grant_permits = limiter.grant_permits

    def grant_too_many(state):
        state.running_count = 0
        grant_permits(state)

    patch(limiter, "grant_permits", grant_too_many)


def ignore_gaps(kind):
    def apply_mutation(patch):
        analyze_gap = gap_analysis._analyze_gap

        def report_as_harmless(known, route, build, gap, has_failed):
            is_ignored = gap.kind == kind
            return (
                Compatibility.HARMLESS
                if is_ignored
                else analyze_gap(known, route, build, gap, has_failed)
            )

        patch(run, "DEPLOY_PROBABILITY", 1)
        patch(gap_analysis, "_analyze_gap", report_as_harmless)

    apply_mutation.__name__ = f"ignore_{kind}_gaps"
    return apply_mutation


def disable_change_tracking(patch):
    patch(MutableState, "mark_changed", lambda state, item: None)


@pytest.mark.parametrize(
    ("apply_mutation", "invariant"),
    [
        (ignore_fences, Invariant.ONE_HISTORY),
        (disable_deduplication, Invariant.ONCE),
        (omit_rejection_records, Invariant.FINAL),
        (accept_expired_requests, Invariant.FINAL),
        (skip_claims, Invariant.AT_MOST_ONCE),
        (apply_timeouts_immediately, Invariant.NO_OVERLAP),
        (ignore_attempts_of_closed_runs, Invariant.NO_OVERLAP),
        (start_ended_tasks, Invariant.NO_OVERLAP),
        (lose_commits, Invariant.DURABLE),
        (lose_commits, Invariant.COMMIT_FIRST),
        *[
            (send_before_commit(message_type), Invariant.COMMIT_FIRST)
            for message_type in (ActivityTask, QueryTask, DecisionTask)
        ],
        (disable_redispatch, Invariant.LIVE),
        (skip_dependency_checks, Invariant.LIVE),
        (omit_rollback_log, Invariant.LIVE),
        (shorten_timers, Invariant.ON_TIME),
        (make_workflows_nondeterministic, Invariant.STATELESS),
        (ignore_granted_permits, Invariant.CONTAINED),
        *[(ignore_gaps(kind), Invariant.LOSSLESS) for kind in ("field", "signal", "patch")],
        (disable_change_tracking, "reload"),
    ],
)
def test_a_checker_detects_a_mutation(apply_mutation, invariant, monkeypatch):
    monkeypatch.setattr(run, "RECOVERY_TIMEOUT_S", 40)
    apply_mutation(monkeypatch.setattr)
    results = map(simulate_seed, range(MAX_SEEDS_PER_MUTATION))
    violations = (violation for result in results for violation in result.violations)
    assert any(violation.invariant == invariant for violation in violations)


def test_a_violation_that_a_workload_records_is_reported():
    async def run_script(cluster, client):
        await workloads.expect_outcome(await client.start(app.chain, 2, 0, id="id"), 5)

    assert run.simulate_script(run_script).violations == [(Invariant.ONCE, "id: got 1, expected 5")]


class TestMemoryStore(StoreContract):
    @pytest.fixture
    def open_store(self):
        stores = {}

        async def open_store(namespace):
            return stores.setdefault(namespace, MemoryStore())

        return open_store
