"""Nodes, whose coordinator fails together with its members."""

import asyncio
from collections import Counter

import pytest

from perdure import WorkflowStuck
from perdure.decider import Decider
from perdure.shared.config.settings import ROLE_NAMES
from tests.simulation.loop import current_process
from tests.simulation.run import simulate_script
from tests.support.checkers import app, workloads


def assert_no_violations(run_script, node_count, remote_count=0):
    """`remote_count` is the number of deciders, and of workers, outside the nodes."""
    counts = {"coordinator": node_count, "decider": 1 + remote_count, "worker": 1 + remote_count}
    settings = {"node_counts": counts | {"client": 1}, "colocated_roles": ROLE_NAMES}
    result = simulate_script(run_script, shard_count=2, store_latency_s=0.005, **settings)
    assert result.violations == []


def count_tasks(cluster):
    """Returns a counter, by node, of the tasks that members receive from now on."""
    counts = Counter()
    for node in cluster.list_ready_nodes("decider", "worker"):

        def count_message(sender, message, node=node, handle_message=node.role.handle_message):
            counts[node] += type(message).__name__ in ("ActivityTask", "DecisionTask")
            handle_message(sender, message)

        node.role.handle_message = count_message
    return counts


def test_tasks_stay_in_the_node_until_its_slots_are_in_use():
    async def run_script(cluster, client):
        await asyncio.sleep(1)
        counts = count_tasks(cluster)
        [_, decider, worker] = cluster.nodes[0].group
        slot_count = worker.role.slots
        await asyncio.gather(*(client.run(app.chain, 2, 0.1) for _ in range(slot_count)))
        assert +counts == {decider: 3 * slot_count, worker: 2 * slot_count}

        counts.clear()
        await asyncio.gather(*(client.run(app.chain, 1, 5) for _ in range(slot_count + 1)))
        assert [counts[node] for node in cluster.list_ready_nodes("worker")] == [slot_count, 1]

    assert_no_violations(run_script, node_count=1, remote_count=1)


def test_a_busy_node_that_loses_only_the_broker_hands_over_its_shards():
    async def run_script(cluster, client):
        await asyncio.sleep(3)
        first, second = cluster.list_ready_nodes("coordinator")
        for index in range(8):  # they keep direct messages flowing on both nodes
            await client.start(app.chain, 12, 0.8, id=f"busy-{index}")
        for node in first.group:
            node.transport.start_outage(30, is_detected=False)
        await asyncio.sleep(4.5)
        assert first.group[2].role.running_count == 0
        await asyncio.sleep(3.5)
        assert (first.role.shards, second.role.shards) == ([], [0, 1])

    assert_no_violations(run_script, node_count=2)


@pytest.mark.parametrize("offset_s", [0, 0.25, 0.5, 0.75])
def test_the_tasks_of_a_crashed_node_are_retried_within_seven_seconds(offset_s):
    async def run_script(cluster, client):
        await asyncio.sleep(3 + offset_s)
        handles = [await client.start(app.chain, 1, 30, id=f"long-{index}") for index in range(8)]
        await asyncio.sleep(1)
        crashed, survivor = cluster.list_ready_nodes("worker")
        assert crashed.role.list_task_tokens()
        cluster.crash_node(crashed, 60)
        await asyncio.sleep(7)
        [coordinator] = cluster.list_ready_nodes("coordinator")
        assert list(coordinator.role._registry.members) == [
            node.role.channel.address for node in survivor.group[1:]
        ]
        await asyncio.gather(*(handle.result() for handle in handles))

    assert_no_violations(run_script, node_count=2)


@pytest.mark.parametrize("node_count", [1, 2, 3])
def test_a_task_that_crashes_every_node_fails(node_count):
    async def run_script(cluster, client):
        await workloads.run_poison_workload(client, "poison", cluster.random)

    assert_no_violations(run_script, node_count)


@pytest.mark.parametrize("node_count", [2, 3])
def test_a_decision_task_that_crashes_every_node_makes_its_run_stuck(node_count, monkeypatch):
    async def run_script(cluster, client):
        def crash_process(*_):
            cluster.crash_node(current_process.get(), 0.5)

        with monkeypatch.context() as patch:
            patch.setattr(Decider, "_handle_decision_task", crash_process)
            handle = await client.start(app.chain, 1, 0)
            with pytest.raises(WorkflowStuck):
                await handle.result()
        await workloads.retry_while_stuck(handle.result)

    assert_no_violations(run_script, node_count)
