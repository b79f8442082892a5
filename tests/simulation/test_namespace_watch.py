"""A watcher of the namespace gets every event or an error, and its feed leaves nothing behind."""

import asyncio

import pytest

from perdure.shared.protocol import event_feed
from perdure.starter.visibility import watch
from tests.simulation import run
from tests.simulation.failpoints import Failpoint
from tests.simulation.run import simulate_script, simulate_seed
from tests.simulation.watch_check import NamespaceWatcher
from tests.support.checkers import app
from tests.support.checkers.invariants import Invariant

MAX_SEEDS_PER_MUTATION = 50


async def list_feed_keys(store):
    return [key async for page in store.iter_keys() for *_, key in page if key.startswith("feed")]


async def disconnect_client(cluster, duration_s):
    """Runs a workflow to its end while only the watcher's client is cut off from the broker."""
    [node] = cluster.list_ready_nodes("client")
    handle = await node.role.start(app.chain, 5, 0.1, delay=1)
    node.transport.start_outage(duration_s, is_detected=True)
    await asyncio.sleep(duration_s)
    await handle.result()


async def lose_connection(cluster, client):
    await disconnect_client(cluster, 30)


async def crash_before_publishing(cluster, client):
    [node] = cluster.list_ready_nodes("coordinator")
    node.set_failpoint(Failpoint.AFTER_COMMIT, lambda node: cluster.crash_node(node, 1))
    await client.run(app.continuations, 2, 0.1)


@pytest.mark.parametrize("inject_fault", [lose_connection, crash_before_publishing])
@pytest.mark.parametrize("max_buffered_events", [0, watch.MAX_BUFFERED_EVENTS])
def test_missed_events_are_read_from_the_store(inject_fault, max_buffered_events, monkeypatch):
    monkeypatch.setattr(event_feed, "SEGMENT_LENGTH", 4)
    monkeypatch.setattr(watch, "MAX_BUFFERED_EVENTS", max_buffered_events)

    async def run_script(cluster, client):
        await (watcher := NamespaceWatcher(cluster)).start()
        await inject_fault(cluster, client)
        assert await watcher.list_violations() == []
        assert watcher.event_ids

    assert simulate_script(run_script, shard_count=2).violations == []


def test_a_watcher_that_outlives_its_feed_raises():
    async def run_script(cluster, client):
        await (watcher := NamespaceWatcher(cluster)).start()
        await disconnect_client(cluster, event_feed.LIFETIME_TICKS + 5)
        assert "no coordinator heard from it for 60 s" in str(watcher.error)

    assert simulate_script(run_script).violations == []


async def overflow_feed(cluster, client):
    await client.run(app.chain, 10, 0.1)


async def delete_run(cluster, client):
    handle = await client.start(app.chain, 0, 0)
    await handle.result()
    await handle.delete()


@pytest.mark.parametrize(
    ("lose_events", "message"), [(overflow_feed, "too far behind"), (delete_run, "was deleted")]
)
def test_a_watcher_raises_if_missed_events_are_gone(lose_events, message, monkeypatch):
    monkeypatch.setattr(event_feed, "SEGMENT_LENGTH", 2)
    monkeypatch.setattr(event_feed, "MIN_RETAINED_ENTRIES", 4)
    monkeypatch.setattr(watch, "MAX_BUFFERED_EVENTS", 0)

    async def run_script(cluster, client):
        await (watcher := NamespaceWatcher(cluster)).start()
        await lose_events(cluster, client)
        await watcher.task
        assert message in str(watcher.error)
        assert len(await list_feed_keys(cluster.store)) <= 5

    assert simulate_script(run_script, store_latency_s=0.001).violations == []


@pytest.mark.parametrize("single_coordinator", [False, True])
def test_the_feed_exists_only_for_a_watcher(single_coordinator, monkeypatch):
    monkeypatch.setattr(event_feed, "SEGMENT_LENGTH", 2)

    async def run_script(cluster, client):
        await client.run(app.chain, 1, 0)
        assert await list_feed_keys(cluster.store) == []
        await (watcher := NamespaceWatcher(cluster)).start()
        await client.run(app.chain, 3, 0)
        watcher.task.cancel()
        assert len(await list_feed_keys(cluster.store)) > 2
        await asyncio.sleep(event_feed.LIFETIME_TICKS + 2)
        assert await list_feed_keys(cluster.store) == []

    assert simulate_script(run_script, single_coordinator=single_coordinator).violations == []


def test_the_checker_detects_a_watcher_that_ignores_gaps(monkeypatch):
    read_missed_events = watch._read_missed_events
    monkeypatch.setattr(run, "WATCH_PROBABILITY", 1)
    monkeypatch.setattr(
        watch, "_read_missed_events", lambda *args: read_missed_events(*args[:2], 0, 0)
    )
    results = map(simulate_seed, range(MAX_SEEDS_PER_MUTATION))
    violations = (violation for result in results for violation in result.violations)
    assert any(violation.invariant == Invariant.WATCHES for violation in violations)
