from datetime import UTC, datetime, timedelta
from random import Random

import pytest

from perdure.shared.protocol import keys
from perdure.shared.protocol.search_indexes import list_index_entries
from perdure.shared.protocol.state import Header, Run, encode_state
from perdure.shared.protocol.value_types import RunSpec, Status
from perdure.shared.storage.store_reader import StoreReader, read_store_metadata
from perdure.shared.storage.stores.sqlite import SqliteStore
from perdure.shared.store import Commit
from perdure.starter.visibility.listing import RunFilter, encode_cursor, scan_runs
from tests.integration.client import app

SHARD_COUNT = 5


class CountingStore(SqliteStore):
    entry_count = 0

    async def scan(self, scans):
        results = await super().scan(scans)
        self.entry_count += sum(map(len, results))
        return results


async def create_store(runs):
    store = CountingStore(":memory:")
    await read_store_metadata(store, SHARD_COUNT)
    commits = [Commit(shard, b"", b"1") for shard in range(SHARD_COUNT)]
    for run in runs:
        commit = commits[keys.compute_shard_index(run.workflow_id, SHARD_COUNT)]
        commit.puts.append(
            (keys.build_state_key(run.workflow_id), "header", encode_state(Header(run)))
        )
        commit.index_adds += list_index_entries(run)
    await store.commit(commits)
    return store


def build_run(number, started_ms, name="a", tags=(), status=Status.RUNNING):
    spec = RunSpec(name, tags=tags)
    return Run(f"w{number}", f"{number:016x}", spec, started_ms, start_request_id="", status=status)


@pytest.mark.parametrize("oldest_first", [False, True])
async def test_every_filter_agrees_with_a_linear_search(oldest_first):
    random = Random(1)
    statuses = [Status.COMPLETED, Status.FAILED, Status.STUCK]
    tag_probabilities = {"common": 0.9, "some": 0.3, "rare": 0.01}
    runs = [
        build_run(
            number,
            random.randrange(500),
            random.choice("aab"),
            tuple(
                tag
                for tag, probability in tag_probabilities.items()
                if random.random() < probability
            ),
            *random.choices(statuses, [20, 5, 1]),
        )
        for number in range(2000)
    ]
    runs.sort(key=lambda run: (run.started_ms, run.run_id), reverse=not oldest_first)
    reader = StoreReader(await create_store(runs))
    for _ in range(40):
        run_filter = RunFilter(
            tuple(random.sample(statuses, random.randrange(3))),
            random.choice([None, "a", "b"]),
            tuple(random.sample(sorted(tag_probabilities), random.randrange(3))),
            random.choice([None, 100]),
            random.choice([None, 400]),
        )
        expected = [
            run
            for run in runs
            if run_filter.matches(run)
            and run_filter.type in (None, run.workflow.name)
            and (run_filter.since_ms or 0) <= run.started_ms < (run_filter.until_ms or 500)
        ]
        skip_count = random.randrange(len(expected) + 1)
        cursor = encode_cursor(expected[skip_count - 1]) if skip_count else None
        actual = scan_runs(reader, run_filter, cursor, oldest_first=oldest_first)
        assert [run async for run in actual] == expected[skip_count:], run_filter


@pytest.mark.parametrize("run_filter", [RunFilter(), RunFilter((Status.RUNNING,), "a", ("rare",))])
async def test_the_first_result_reads_few_entries_of_a_large_store(run_filter):
    runs = [build_run(number, number, tags=("rare",) * (number < 3)) for number in range(10_000)]
    store = await create_store(runs)
    await anext(scan_runs(StoreReader(store), run_filter))
    assert store.entry_count < 1000


async def test_the_client_lists_and_pages(engine):
    async with engine(app) as client:
        for number in range(7):
            await client.run(app.doubling, number, id=f"d{number}", tags=["odd"] * (number % 2))
        await client.start(app.Cart, id="cart", tags=["odd"])

        async def list_ids(**filters):
            return [run.id async for run in client.list(**filters)]

        assert await list_ids(status="Running") == ["cart"]
        assert await list_ids(type="doubling", tags=["odd"]) == ["d5", "d3", "d1"]
        assert await list_ids(status=["running", "completed"], limit=2) == ["cart", "d6"]
        assert await list_ids(since=datetime.now(UTC) + timedelta(hours=1)) == []
        first = await client.list_page(limit=4)
        second = await client.list_page(limit=4, cursor=first.cursor)
        assert [run.id for run in first.runs + second.runs] == await list_ids()
        assert second.cursor is None
        with pytest.raises(ValueError, match="not a cursor"):
            await client.list_page(cursor="page-2")
        with pytest.raises(ValueError, match="status must be one of"):
            await list_ids(status="done")


async def test_a_workflow_that_continues_during_a_listing_is_not_missed():
    old_run, new_run = build_run(1, 1_000), build_run(1, 2_000)
    store = await create_store([old_run])
    old_run.status, old_run.continued_as = Status.CONTINUED, "f" * 16
    new_run.run_id = old_run.continued_as
    commit = Commit(keys.compute_shard_index("w1", SHARD_COUNT), b"1", b"2")
    commit.puts.append((keys.build_state_key("w1"), "header", encode_state(Header(new_run))))
    commit.puts.append((keys.build_past_runs_key("w1"), old_run.run_id, encode_state(old_run)))
    await store.commit([commit])  # leaves the indexes as they were before the continue-as-new
    runs = scan_runs(StoreReader(store), RunFilter((Status.RUNNING,)))
    assert [run.run_id async for run in runs] == [new_run.run_id]
