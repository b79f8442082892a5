"""Searches runs that are written directly to a store, so that there can be thousands."""

from random import Random

import pytest

from perdure.shared.backends import connect_store
from perdure.shared.protocol import keys
from perdure.shared.protocol.attributes import update_attributes
from perdure.shared.protocol.search_indexes import list_index_entries
from perdure.shared.protocol.state import Header, Run, encode_state
from perdure.shared.protocol.value_types import RunSpec, Status
from perdure.shared.storage.store_reader import StoreReader, read_store_metadata
from perdure.shared.storage.stores.sqlite import SqliteStore
from perdure.shared.store import Commit
from perdure.starter.records import RunInfo
from perdure.starter.storage.run_repository import RunRepository
from perdure.starter.visibility import index_plans, listing
from perdure.starter.visibility.listing import build_run_filter, count_runs, read_page
from tests.integration.search import model

SHARD_COUNT = 4


class CountingStore(SqliteStore):
    entry_count = 0
    run_count = 0

    async def scan(self, scans):
        results = await super().scan(scans)
        self.entry_count += sum(map(len, results))
        return results

    async def fields(self, keys):
        self.run_count += len(keys)
        return await super().fields(keys)


async def write_runs(store, runs):
    await read_store_metadata(store, SHARD_COUNT)
    commits = [Commit(shard, b"", b"1") for shard in range(SHARD_COUNT)]
    for run in runs:
        commit = commits[keys.compute_shard_index(run.workflow_id, SHARD_COUNT)]
        state_key = keys.build_state_key(run.workflow_id)
        commit.puts.append((state_key, keys.HEADER_FIELD, encode_state(Header(run))))
        commit.index_adds += list_index_entries(run)
    await store.commit(commits)
    return RunRepository(StoreReader(store), None)


def build_run(number, workflow_id, started_ms, attributes, status=Status.RUNNING, tags=()):
    spec = RunSpec("order", tags=tags, attributes=update_attributes((), attributes))
    return Run(workflow_id, f"{number:016x}", spec, started_ms, "", status)


async def read_pages(repository, limit, **filters):
    pages = [await read_page(repository, build_run_filter(**filters), None, limit)]
    while cursor := pages[-1].cursor:
        pages.append(await read_page(repository, build_run_filter(**filters), cursor, limit))
    return pages


async def assert_searches_agree(store, random, filter_count, monkeypatch):
    runs = [
        build_run(
            number,
            f"{model.generate_id_part(random, 3)}{number}x",
            random.randrange(500),
            model.generate_attributes(random),
            *random.choices([Status.COMPLETED, Status.RUNNING, Status.FAILED], [20, 5, 1]),
            ("some",) * (random.random() < 0.3),
        )
        for number in range(1_200)
    ]
    runs.sort(key=lambda run: (run.started_ms, run.run_id), reverse=True)
    infos = list(map(RunInfo.from_run, runs))
    repository = await write_runs(store, runs)
    for _ in range(filter_count):
        # These select among the plans, and must not change a result.
        monkeypatch.setattr(index_plans, "MIN_SAMPLE_ENTRIES", 1)
        monkeypatch.setattr(index_plans, "MIN_MATCH_RATIO", random.choice([0, 0.1, 2]))
        monkeypatch.setattr(index_plans, "MAX_SORTED_ENTRIES", random.choice([100, 10_000]))
        monkeypatch.setattr(listing, "MAX_PAGE_COST", random.choice([100, 10_000]))
        filters, expected = model.generate_filters(random, infos)
        pages = await read_pages(repository, 1 + len(expected) // 3, **filters)
        assert [run for page in pages for run in page.runs] == expected, filters
        assert await count_runs(repository, build_run_filter(**filters)) == len(expected), filters


async def test_results_equal_those_of_a_plain_filter(monkeypatch):
    await assert_searches_agree(SqliteStore(":memory:"), Random(1), 150, monkeypatch)


@pytest.mark.parametrize("url_fixture", ["redis_url", "postgres_url"])
async def test_results_on_a_server_equal_those_of_a_plain_filter(
    url_fixture, namespace, request, monkeypatch
):
    store = await connect_store(request.getfixturevalue(url_fixture), namespace)
    try:
        await assert_searches_agree(store, Random(url_fixture), 15, monkeypatch)
    finally:
        await store.close()


@pytest.fixture(scope="module")
def many_runs():
    return [
        build_run(
            n, f"order-{n:05}", n, {"amount": n * 7_919 % 1_000, "customer": n % 2_000, "n": n}
        )
        for n in range(20_000)
    ]


async def test_a_page_reads_a_small_part_of_a_large_store(many_runs):
    store = CountingStore(":memory:")
    repository = await write_runs(store, many_runs)
    for filters, run_count in [
        ({"where": "customer == 42"}, 10),
        ({"where": "amount >= 500"}, 20),
        ({"where": "100 <= n < 105"}, 5),
        ({"where": "n >= 100 and amount >= 0 and n < 105"}, 5),
        ({"where": "amount >= 0 and customer == 42", "status": "running"}, 10),
        ({"id_prefix": "order-"}, 20),
        ({"id_prefix": "order-0010"}, 10),
    ]:
        store.entry_count = store.run_count = 0
        page = await read_page(repository, build_run_filter(**filters), None, 20)
        assert len(page.runs) == run_count
        assert store.entry_count < 2_000 and store.run_count < 200, filters

    store.run_count = 0
    assert await count_runs(repository, build_run_filter(where="amount >= 500")) == 10_000
    assert store.run_count == 0


async def test_a_substring_scan_is_paged_and_reports_its_progress(many_runs, monkeypatch):
    monkeypatch.setattr(listing, "MAX_PAGE_COST", 1_000)
    repository = await write_runs(SqliteStore(":memory:"), many_runs[:5_000])
    pages = await read_pages(repository, 100, id_contains="00042")
    assert [run.id for page in pages for run in page.runs] == ["order-00042"]
    assert sum(page.scanned_count for page in pages) == 5_000
    *positions, last_position = [page.scanned_to for page in pages]
    assert len(positions) > 1 and positions == sorted(set(positions), reverse=True)
    assert last_position is None
