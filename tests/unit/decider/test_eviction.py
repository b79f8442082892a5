import asyncio
import gc
import logging
import weakref

from perdure import workflow
from perdure.decider.sticky_cache import StickyCache
from tests.unit.decider.asyncio_stress import step
from tests.unit.decider.history_builder import HistoryBuilder, replay_history


def test_eviction_unwinds_every_task_without_a_decision_or_a_log_line(start_run, caplog):
    unwound = []

    async def yield_one():
        try:
            yield 1
        finally:
            unwound.append("generator")

    async def step_with_cleanup(label):
        try:
            await step(label)
        except BaseException:
            logging.getLogger("app").error("caught")
            await step("clean up")
        finally:
            unwound.append(label)

    @workflow.define
    async def run_nested_tasks():
        await anext(yield_one())
        async with workflow.Saga() as saga, asyncio.TaskGroup() as group:
            saga.compensate(unwound.append, "compensated")
            group.create_task(step_with_cleanup("child"))
            await step_with_cleanup("parent")

    run = start_run(run_nested_tasks, verify=False)
    run.decide()
    decisions = list(run.decisions)
    run.cached_replay.close()
    assert sorted(unwound) == ["child", "generator", "parent"]
    assert run.decisions == decisions
    assert not caplog.records


def test_code_that_suppresses_eviction_is_never_finalized_by_the_garbage_collector(start_run):
    ran_outside_loop = []

    @workflow.define
    async def suppress_everything():
        while True:
            try:
                await step("again")
            except BaseException:
                ran_outside_loop.append(asyncio._get_running_loop() is None)

    run = start_run(suppress_everything, verify=False)
    run.decide()
    run.cached_replay.close()
    gc.collect()
    assert set(ran_outside_loop) == {False}


def test_a_dropped_run_is_torn_down_and_freed():
    instances, cleaned = [], []

    @workflow.define
    class Dropped:
        async def run(self):
            instances.append(weakref.ref(self))
            try:
                await step("x")
            finally:
                cleaned.append(await step("must not run as an ordinary function"))

    HistoryBuilder(Dropped, verify=False).decide()
    gc.collect()
    assert [instance() for instance in instances] == [None]
    assert not cleaned


def test_an_evicted_run_leaves_no_reference_cycle(start_run, request):
    @workflow.define
    class Waiting:
        async def run(self):
            await workflow.wait_until(lambda: False, timeout=60)

        @workflow.signal
        async def run_step(self):
            await step("x")

        @workflow.signal
        async def fan_out(self):
            await asyncio.gather(step("x"), step("y"))

    run = start_run(Waiting, verify=False)
    run.send_signal("run_step").send_signal("fan_out").decide()
    execution = weakref.ref(run.cached_replay.execution)
    gc.disable()
    request.addfinalizer(gc.enable)
    run.deploy_code(Waiting)  # closes and drops the cached replay
    assert execution() is None


@workflow.define
async def retain_text(text: str):
    await step("x")


def add_to_cache(cache, start_run, name, text=""):
    run = start_run(retain_text, text)
    run.decide()
    cache.put((name, "run"), 7, entry := replay_history(retain_text, run.events))
    return entry


def test_the_cache_evicts_the_least_recently_used_run(start_run):
    cache = StickyCache(max_runs=2)
    first = add_to_cache(cache, start_run, "first")
    second = add_to_cache(cache, start_run, "second")
    assert cache.take(("first", "run"), 8) is None
    cache.put(("first", "run"), 7, cache.take(("first", "run"), 7))
    add_to_cache(cache, start_run, "third")
    assert second.execution is None
    assert cache.take(("first", "run"), 7) is first


def test_the_cache_is_bounded_by_size(start_run):
    cache = StickyCache(max_bytes=1_000_000)
    for name in range(30):
        add_to_cache(cache, start_run, str(name), "x" * 100_000)
    assert len(cache) == 9


def test_a_conversation_is_not_counted_for_each_step_that_it_was_sent_to(start_run):
    @workflow.define
    async def converse():
        for turn in range(1, 100):
            await step("x" * 1_000 * turn)

    run = start_run(converse, verify=False)
    run.decide()
    for activity_id in range(1, 50):
        run.complete_activity(str(activity_id), "reply").decide()
    assert 50_000 < run.cached_replay.estimate_size_bytes() < 200_000
