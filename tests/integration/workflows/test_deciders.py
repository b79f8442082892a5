"""The decider role: its cache, its reads of the store, and its use of the payload codec."""

import asyncio
import logging

import pytest

from perdure import activity, workflow
from perdure.decider import service
from perdure.decider.sticky_cache import StickyCache
from perdure.shared.storage.store_reader import StoreReader
from perdure.shared.store import StoreError
from tests.support.polling import wait_until
from tests.unit.decider import asyncio_stress


@activity.define
async def to_upper(word: str) -> str:
    return word.upper()


@workflow.define
class WordCollector:
    def __init__(self):
        self.results: list[str] = []
        self.is_stopped = False

    async def run(self, words: list[str]) -> list[str]:
        async with workflow.Saga() as saga:
            saga.compensate(to_upper, "never")
            try:
                for word in words:
                    workflow.logger.info("adding %s", word)
                    await self.add_word(word)
                await workflow.wait_until(lambda: self.is_stopped)
            finally:
                workflow.logger.info("finally")
        return [*self.results, await workflow.run_child(echo, "child")]

    @workflow.update
    async def add_word(self, word: str) -> int:
        self.results.append(await to_upper(word))
        return len(self.results)

    @workflow.query
    def count(self) -> int:
        return len(self.results)

    @workflow.signal
    def stop(self) -> None:
        self.is_stopped = True


@workflow.define
async def echo(word: str) -> str:
    return word


async def run_collector(client):
    handle = await client.start(WordCollector, ["a", "secret"], id="collector")
    await wait_until(lambda: handle.query(WordCollector.count), predicate=lambda count: count >= 2)
    assert await handle.update(WordCollector.add_word, "c") == 3
    await handle.signal(WordCollector.stop)
    assert await handle.result() == ["A", "SECRET", "C", "child"]
    return handle


@pytest.fixture
def no_cache(monkeypatch):
    monkeypatch.setattr(service, "StickyCache", lambda: StickyCache(max_runs=0))


async def test_without_a_cache_each_step_and_log_record_occurs_once(engine, no_cache, caplog):
    caplog.set_level(logging.INFO, "perdure.workflow")
    async with engine(WordCollector, echo, to_upper) as client:
        history = await (await run_collector(client)).history()
    logged = [(r.message, r.workflow_id) for r in caplog.records if r.name == "perdure.workflow"]
    assert logged == [
        ("adding a", "collector"),
        ("adding secret", "collector"),
        ("finally", "collector"),
    ]
    assert [event.type for event in history].count("ActivityTaskScheduled") == 3


async def test_every_asyncio_primitive_works_in_the_engine(perdure_env):
    async with perdure_env(asyncio_stress) as env:
        assert "aborted" in await env.client.run(asyncio_stress.use_all_primitives)


async def test_a_cached_run_reads_no_history(embedded_engine, monkeypatch):
    monkeypatch.setattr(service, "load_history", None)

    @workflow.define
    async def run_two_steps() -> str:
        return await to_upper("a") + await to_upper("b")

    async with embedded_engine(run_two_steps, to_upper) as client:
        assert await client.run(run_two_steps) == "AB"


async def test_a_replay_retries_through_a_store_outage(embedded_engine, no_cache, monkeypatch):
    outages = [True, True, False, True]

    class FailingReader(StoreReader):
        def iter_history_pages(self, *args):
            if outages and outages.pop(0):
                raise StoreError("unreachable")
            return super().iter_history_pages(*args)

    monkeypatch.setattr(service, "StoreReader", FailingReader)
    async with embedded_engine(WordCollector, echo, to_upper) as client:
        await run_collector(client)
    assert not outages


async def test_a_slow_replay_keeps_its_task_and_delays_no_other_run(embedded_engine, monkeypatch):
    deciders, load_allowed, load = [], asyncio.Event(), service.load_history

    async def delayed_load(*args):
        await load_allowed.wait()
        await load(*args)

    def record_decider(self, start=service.Decider.start):
        deciders.append(self)
        return start(self)

    monkeypatch.setattr(service, "load_history", delayed_load)
    monkeypatch.setattr(service.Decider, "start", record_decider)
    async with embedded_engine(WordCollector, echo, to_upper) as client:
        [decider] = deciders
        slow = await client.start(WordCollector, [], id="slow")
        await slow.update(WordCollector.add_word, "a")
        decider.cache.clear()
        await slow.signal(WordCollector.stop)
        assert await client.run(echo, "fast") == "fast"
        assert [task_token.workflow_id for task_token in decider.list_task_tokens()] == ["slow"]
        load_allowed.set()
        assert await slow.result() == ["A", "child"]
        assert not decider.list_task_tokens()


class ReversingCodec:
    def encode(self, data):
        return data[::-1]

    decode = encode


@pytest.mark.parametrize("cache", ["enabled", "disabled"])
async def test_the_decider_encodes_payloads_with_the_codec(embedded_engine, request, cache):
    if cache == "disabled":
        request.getfixturevalue("no_cache")
    async with embedded_engine(
        WordCollector, echo, to_upper, codec=f"{__name__}:ReversingCodec"
    ) as client:
        await run_collector(client)
        run = await client.reader.get_run("collector")
        stored = await client.reader.get_events("collector", run.run_id, 1, run.last_event_id)
    assert "secret" not in str(stored).lower()
