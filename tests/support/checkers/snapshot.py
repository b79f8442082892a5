"""The input of the checkers: the store's contents once the engine is idle, and the operations."""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field

from perdure.shared.protocol import keys, search_indexes
from perdure.shared.protocol.events import decode_event
from perdure.shared.protocol.state import decode_run
from perdure.shared.protocol.value_types import Status
from perdure.shared.storage.compressed_events import HistoryCodec
from perdure.shared.storage.packed_history import read_history_entries
from perdure.shared.storage.store_reader import StoreReader, decode_state_table
from perdure.shared.store import Scan
from tests.support.checkers import app

PAGE_SIZE = 1_000
# A history is read this far past its run's last_event_id, to detect any events written there.
EXTRA_EVENT_COUNT = 1_000
SEARCH_INDEX_KEYS = (
    search_indexes.build_attribute_index_key("ordered_at"),
    search_indexes.build_value_index_key("ordered_at"),
    search_indexes.ID_INDEX,
)


@dataclass
class Snapshot:
    operations: dict = field(default_factory=lambda: defaultdict(list))  # by OperationType
    runs: dict = field(default_factory=dict)  # workflow id → each `Run`, the latest last
    encoded_histories: dict = field(default_factory=dict)  # by run id
    indexed_runs: set = field(default_factory=set)  # (status, workflow id, run id)
    search_entries: set = field(default_factory=set)  # (key, entry), for SEARCH_INDEX_KEYS
    leaks: list = field(default_factory=list)  # describes data that an idle engine must not store
    extra_apps: tuple = ()  # modules that define workflows in addition to those of `app`
    max_clock_skew_ms: int = 0  # between a coordinator's clock and the operation log's

    def iter_runs(self):
        return itertools.chain.from_iterable(self.runs.values())

    def decode_history(self, run):
        return [decode_event(entry) for entry in self.encoded_histories[run.run_id]]

    def find_run(self, workflow_id, run_id):
        return next((run for run in self.runs.get(workflow_id, ()) if run.run_id == run_id), None)

    def count_events(self):
        return sum(map(len, self.encoded_histories.values()))


async def take_snapshot(store, operations, max_clock_skew_ms=0):
    snapshot = Snapshot(max_clock_skew_ms=max_clock_skew_ms)
    for operation in operations:
        snapshot.operations[operation.type].append(operation)
    shard_count = await StoreReader(store).get_shard_count()
    for shard in range(shard_count):
        for status in Status:
            for entry in await _scan_index(store, shard, keys.build_status_index_key(status)):
                _, run_id, workflow_id = keys.decode_run_entry(entry)
                snapshot.indexed_runs.add((status, workflow_id, run_id))
        for key in keys.BUSY_INDEX, keys.DUE_INDEX, search_indexes.RETRYING_INDEX:
            entries = await _scan_index(store, shard, key)
            snapshot.leaks += [f"the index {key} still has {entry!r}" for entry in entries]
        for key in SEARCH_INDEX_KEYS:
            snapshot.search_entries |= {(key, e) for e in await _scan_index(store, shard, key)}
        [routes] = await store.tables([(shard, keys.EVICTED_TASK_COUNTS_KEY)])
        snapshot.leaks += [f"the route {route} still has an evicted backlog" for route in routes]
    ids = {id for _, id, _ in snapshot.indexed_runs}
    ids |= {operation.workflow_id for operation in operations}
    ids |= {keys.LIMIT_PREFIX + key for key in app.LIMITS}
    for batch in itertools.batched(sorted(ids), PAGE_SIZE, strict=False):
        locations = [(keys.compute_shard_index(id, shard_count), id) for id in batch]
        await _read_workflows(store, snapshot, locations)
    return snapshot


async def _scan_index(store, shard, key):
    entries = []
    while True:
        [page] = await store.scan([Scan(shard, key, PAGE_SIZE, entries[-1] if entries else None)])
        entries += page
        if len(page) < PAGE_SIZE:
            return entries


async def _read_tables(store, build_key, locations):
    tables = await store.tables([(shard, build_key(id)) for shard, id in locations])
    return dict(zip(locations, tables, strict=True))


async def _read_workflows(store, snapshot, locations):
    """Adds to `snapshot` the workflows at `locations`, which are (shard, workflow id) pairs."""
    state_tables = await _read_tables(store, keys.build_state_key, locations)
    past_run_tables = await _read_tables(store, keys.build_past_runs_key, locations)
    missing = [location for location, table in state_tables.items() if not table]
    deduplication_tables = await _read_tables(store, keys.build_deduplication_key, missing)
    snapshot.leaks += [
        f"{id!r} has no state, but still has deduplication records"
        for (_, id), table in deduplication_tables.items()
        if table
    ]
    history_ranges = {}
    for shard, id in locations:
        header, field_items = decode_state_table(state_tables[shard, id])
        items, past_runs = (*header.inline_items, *field_items), past_run_tables[shard, id]
        snapshot.leaks += [f"{id!r} still has the pending item {item}" for item in items]
        if header.past_run_count != len(past_runs):
            snapshot.leaks.append(
                f"{id!r} has past_run_count {header.past_run_count}, expected {len(past_runs)}"
            )
        runs = [decode_run(past_runs[run_id]) for run_id in sorted(past_runs)]
        for run in filter(None, [*runs, header.run]):
            snapshot.runs.setdefault(id, []).append(run)
            key = keys.build_history_key(id, run.run_id)
            history_ranges[run.run_id] = shard, key, 0, run.last_event_id + EXTRA_EVENT_COUNT
    histories = await read_history_entries(store, list(history_ranges.values()))
    for (run_id, (shard, key, _, _)), log in zip(history_ranges.items(), histories, strict=True):
        codec = HistoryCodec(store, shard, key)
        snapshot.encoded_histories[run_id] = [await codec.expand_entry(entry) for entry in log]
