"""Measures searches over many runs, which it writes directly to each store."""

import asyncio
import statistics
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

import click

from benchmarks.harness.load import check_equal, measure_duration_s
from benchmarks.harness.report import Report, Table, add_selection_option, define_suite
from perdure.shared.backends import connect_store
from perdure.shared.protocol import keys
from perdure.shared.protocol.search_indexes import list_index_entries
from perdure.shared.protocol.state import Header, Run, encode_state
from perdure.shared.protocol.value_types import RunSpec, Status
from perdure.shared.storage.store_reader import StoreReader, read_store_metadata
from perdure.shared.storage.stores.sqlite import SqliteStore
from perdure.shared.store import Commit, Store
from perdure.starter.storage.run_repository import RunRepository
from perdure.starter.visibility.listing import build_run_filter, count_runs, read_page
from tests.support.postgres_server import PostgresServer
from tests.support.replicated import RedisCluster
from tests.support.servers import RedisServer

SHARD_COUNT = 16
RUNS_PER_COMMIT = 5_000
PAGE_SIZE = 100
REPETITION_COUNT = 5
FIRST_START_MS = 1_800_000_000_000
CUSTOMER_COUNT = 5_003
AMOUNT_COUNT = 1_000_000
# The servers do not persist, which only shortens the load.
SERVERS: dict[str, Callable[[], Any] | None] = {
    "sqlite": None,
    "redis": partial(RedisServer, appendonly="no"),
    "postgres": partial(PostgresServer, fsync="off", shared_buffers="1GB", max_wal_size="8GB"),
    "cluster": partial(RedisCluster, appendonly="no"),
}


def get_id(number: int) -> str:
    return f"order-{2 * number:07}"


def get_amount(number: int) -> int:
    """The amounts are uniform, and unrelated to the start times."""
    return number * 618_033 % AMOUNT_COUNT


def is_customer(number: int) -> bool:
    return number % CUSTOMER_COUNT == 42


# Each case has its filters, and the test of a run's number that gives the expected result.
type Case = tuple[dict[str, Any], Callable[[int], bool]]
CASES: dict[str, Case] = {
    "equality": ({"where": "customer == 'c-42'"}, is_customer),
    "range, 50%": ({"where": "amount >= 500_000"}, lambda n: get_amount(n) >= 500_000),
    "range, 1%": ({"where": "amount < 10_000"}, lambda n: get_amount(n) < 10_000),
    "range, 0.01%": ({"where": "500 <= amount < 600"}, lambda n: 500 <= get_amount(n) < 600),
    "selective and": (
        {"where": "amount > 500_000 and customer == 'c-42'"},
        lambda n: get_amount(n) > 500_000 and is_customer(n),
    ),
    "id prefix, all": ({"id_prefix": "order-"}, lambda n: True),
    "id prefix, 500 old": ({"id_prefix": "order-0001"}, lambda n: 500 <= n < 1_000),
    # The worst case of a prefix or a range: many matches, and none among the newest runs.
    "id prefix, 50,000 old": ({"id_prefix": "order-00"}, lambda n: n < 50_000),
    "id prefix, 500,000 old": ({"id_prefix": "order-0"}, lambda n: n < 500_000),
    "id substring": ({"id_contains": "00042"}, lambda n: "00042" in get_id(n)),
}


@asynccontextmanager
async def open_empty_store(name: str) -> AsyncIterator[Store]:
    async with AsyncExitStack() as cleanup:
        store: Store
        if create_server := SERVERS[name]:
            store = await connect_store(cleanup.enter_context(create_server()).url, "search")
        else:
            directory = cleanup.enter_context(tempfile.TemporaryDirectory())
            store = SqliteStore(Path(directory, "perdure.db"), create=True)
        cleanup.push_async_callback(store.close)
        await read_store_metadata(store, SHARD_COUNT)
        yield store


async def load_runs(store: Store, run_count: int) -> None:
    """Writes each run's record and index entries, and no history. Two commits are in flight."""
    numbers: list[list[int]] = [[] for _ in range(SHARD_COUNT)]
    for number in range(run_count):
        numbers[keys.compute_shard_index(get_id(number), SHARD_COUNT)].append(number)

    async def load_shards(first_shard: int) -> None:
        for shard in range(first_shard, SHARD_COUNT, 2):
            for index, batch in enumerate(batched(numbers[shard], RUNS_PER_COMMIT, strict=False)):
                commit = Commit(shard, b"loaded" if index else b"", b"loaded")
                for run in map(build_run, batch):
                    state_key = keys.build_state_key(run.workflow_id)
                    commit.puts.append((state_key, keys.HEADER_FIELD, encode_state(Header(run))))
                    commit.index_adds += list_index_entries(run)
                commit.index_adds.sort()
                check_equal(await store.commit([commit]), [True])

    await asyncio.gather(load_shards(0), load_shards(1))


def build_run(number: int) -> Run:
    attributes = ("amount", get_amount(number)), ("customer", f"c-{number % CUSTOMER_COUNT}")
    spec = RunSpec("order", attributes=attributes)
    return Run(
        get_id(number), f"{number:016x}", spec, FIRST_START_MS + number, "", Status.COMPLETED
    )


async def measure_case(table: Table, repository: RunRepository, run_count: int, name: str) -> None:
    filters, matches = CASES[name]
    expected_ids = [get_id(number) for number in reversed(range(run_count)) if matches(number)]
    page_times_s: list[float] = []

    async def fill_page() -> None:
        """A substring scan needs several requests to fill a page."""
        ids: list[str] = []
        cursor = None
        while len(ids) < PAGE_SIZE:
            start_s, run_filter = time.perf_counter(), build_run_filter(**filters)
            page = await read_page(repository, run_filter, cursor, PAGE_SIZE - len(ids))
            page_times_s.append(time.perf_counter() - start_s)
            ids += [run.id for run in page.runs]
            if (cursor := page.cursor) is None:
                break
        check_equal(ids, expected_ids[:PAGE_SIZE])

    async def count() -> None:
        check_equal(await count_runs(repository, build_run_filter(**filters)), len(expected_ids))

    for _ in range(REPETITION_COUNT):
        await fill_page()
    page_ms, count_ms = (
        1000 * statistics.median(page_times_s),
        1000 * await measure_duration_s(count()),
    )
    table.add_row(name, len(expected_ids), page_ms, len(page_times_s) // REPETITION_COUNT, count_ms)


@define_suite
@add_selection_option("--stores", SERVERS)
@click.option("--runs", "run_count", type=click.IntRange(1), default=1_000_000, show_default=True)
async def run_suite(report: Report, stores: list[str], run_count: int) -> None:
    """Times a page of 100 runs and a count, for each kind of search on each store."""
    for name in stores:
        with report.capture_failure(name):
            async with open_empty_store(name) as store:
                load_s = await measure_duration_s(load_runs(store, run_count))
                title = f"{name}, {run_count:,} runs, loaded in {load_s:.0f} s"
                table = report.add_table(title, "search", "matches", "page ms", "pages", "count ms")
                for case in CASES:
                    await measure_case(
                        table, RunRepository(StoreReader(store), None), run_count, case
                    )
