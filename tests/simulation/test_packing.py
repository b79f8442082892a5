"""Packing races with reads, forks, deletions and failovers, and changes no result."""

from unittest import mock

from perdure.coordinator import history_packer
from perdure.shared.storage import packed_history
from tests.simulation import run
from tests.simulation.store import StoreConnection

SEEDS = range(20)


def test_every_invariant_holds_if_histories_are_packed_as_their_runs_close(monkeypatch):
    monkeypatch.setattr(StoreConnection, "packs_histories", True, raising=False)
    monkeypatch.setattr(run, "REPLAY_PROBABILITY", 0)  # its check allows no write to a history
    with (
        mock.patch.multiple(history_packer, DELAY_MS=0, RUNS_PER_COMMIT=1),
        mock.patch.object(
            packed_history, "pack_history", wraps=packed_history.pack_history
        ) as pack,
    ):
        results = list(map(run.simulate_seed, SEEDS))
    assert {result.seed: result.violations for result in results if result.violations} == {}
    assert pack.call_count > len(SEEDS)
