"""Reads run entries from the visibility indexes, in order of start time, one window at a time.

A plan is a tree. Its leaves read indexes on every shard, and its other nodes are unions and
intersections. Each node answers the same question: which entries match, from a bound on, as far
as a given number of index entries can tell.
"""

import asyncio
from bisect import bisect_left
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, Protocol

from perdure.shared.protocol.search_indexes import SEPARATOR, convert_value_entries
from perdure.shared.storage.store_reader import StoreReader
from perdure.shared.store import Scan

INITIAL_SCAN_ENTRIES = 128  # per index, summed over all shards
MAX_SCAN_ENTRIES = 4_096
ENTRIES_PER_RUN_READ = 8  # reading a run costs about as much as this many index entries
# A range reads all of its matches at once if under 1% of a sample of the newest runs match.
MIN_SAMPLE_ENTRIES = 400
MIN_MATCH_RATIO = 0.01
MAX_SORTED_ENTRIES = 262_144
_END = b"\xff\xff"  # after a prefix, it sorts above every entry that has the prefix

type Bounds = tuple[bytes, bytes]  # above and below, both exclusive


class Window(NamedTuple):
    entries: list[bytes]  # every match up to `horizon` inclusive, in scan order
    horizon: bytes | None  # None if there are no further matches
    unverified: frozenset[bytes] = frozenset()  # includes the `entries` that may not match


@dataclass(slots=True)
class WindowReader:
    """The position of a scan. Each window starts at one of the exclusive bounds."""

    reader: StoreReader
    above: bytes = b""
    below: bytes = b"\xff"
    descending: bool = True
    entry_count: int = INITIAL_SCAN_ENTRIES

    async def iter_windows(self, plan: Plan) -> AsyncGenerator[Window]:
        while True:
            yield (window := await plan.read_window(self))
            if window.horizon is None:
                return
            if self.descending:
                self.below = window.horizon
            else:
                self.above = window.horizon + _END
            if max(self.entry_count, len(window.entries)) < MAX_SCAN_ENTRIES:
                self.entry_count *= 2
            await asyncio.sleep(0)  # SQLite reads never yield to the event loop

    async def read_ranges(
        self, ranges: Sequence[tuple[str, bytes, bytes]], entry_count: int
    ) -> list[tuple[list[bytes], bool]]:
        """Returns each shard's page of each (key, above, below), and whether it is truncated."""
        shard_count = await self.reader.get_shard_count()
        limit = entry_count // shard_count + 4
        scans = [
            Scan(shard, key, limit, above, below, self.descending)
            for key, above, below in ranges
            for shard in range(shard_count)
        ]
        return [(page, len(page) == limit) for page in await self.reader.store.scan(scans)]

    def find_nearest(self, horizons: Iterable[bytes | None]) -> bytes | None:
        return (max if self.descending else min)(filter(None, horizons), default=None)

    def is_within(self, entry: bytes, horizon: bytes | None) -> bool:
        return horizon is None or (entry >= horizon if self.descending else entry <= horizon)

    def sort_within(self, entries: Iterable[bytes], horizon: bytes | None) -> list[bytes]:
        """Returns the distinct `entries` up to `horizon`, in scan order."""
        ordered = sorted(entries)
        if horizon is not None:
            index = bisect_left(ordered, horizon if self.descending else horizon + _END)
            ordered = ordered[index:] if self.descending else ordered[:index]
        return list(dict.fromkeys(reversed(ordered) if self.descending else ordered))


class Plan(Protocol):
    async def read_window(self, scan: WindowReader) -> Window: ...


@dataclass(slots=True)
class IndexScan:
    """The union of indexes of run entries, or of some values of an index by value."""

    index_keys: Sequence[str]
    prefixes: Sequence[bytes] = (b"",)

    async def read_window(self, scan: WindowReader) -> Window:
        entries: list[bytes] = []
        horizons = []
        ranges = [
            (key, prefix + scan.above, prefix + scan.below)
            for key in self.index_keys
            for prefix in self.prefixes
        ]
        for page, is_truncated in await scan.read_ranges(ranges, scan.entry_count):
            if page and self.prefixes[0]:
                page = convert_value_entries(page)
            entries += page
            horizons.append(page[-1] if is_truncated else None)
        horizon = scan.find_nearest(horizons)
        return Window(scan.sort_within(entries, horizon), horizon)


@dataclass(slots=True)
class FilteredScan:
    """Scans an index whose entries are a run entry, and then optionally a separator and a value."""

    index_key: str
    select_entries: Callable[[list[bytes]], list[bytes]]  # returns the matches' run entries
    scanned_count: int = 0

    async def read_window(self, scan: WindowReader) -> Window:
        pages = await scan.read_ranges([(self.index_key, scan.above, scan.below)], scan.entry_count)
        last_entries = (page[-1] for page, is_truncated in pages if is_truncated)
        horizon = scan.find_nearest(e.partition(SEPARATOR)[0] for e in last_entries)
        entries = list(chain.from_iterable(page for page, _ in pages))
        self.scanned_count += len(entries)
        return Window(scan.sort_within(self.select_entries(entries), horizon), horizon)


@dataclass(slots=True)
class RangeScan:
    """Finds the runs whose value is in a range, newest first, from the cheaper of two indexes.

    Where matches are frequent, a scan by start time soon fills a page. Otherwise they are all read
    from the index by value and sorted. That takes one read per shard, so it cannot miss a run
    whose value changes within the range.
    """

    by_time: FilteredScan
    value_index_key: str
    value_bounds: Sequence[Bounds]
    to_run_entries: Callable[[list[bytes]], list[bytes]]  # converts the entries of that index
    _match_count: int = 0
    _has_read_values: bool = False
    _sorted_entries: list[bytes] | None = None

    async def read_window(self, scan: WindowReader) -> Window:
        assert scan.descending
        sample_count = self.by_time.scanned_count
        is_sparse = self._match_count < sample_count * MIN_MATCH_RATIO
        if is_sparse and sample_count >= MIN_SAMPLE_ENTRIES and not self._has_read_values:
            await self._read_values(scan)
        if (entries := self._sorted_entries) is None:
            window = await self.by_time.read_window(scan)
            self._match_count += len(window.entries)
            return window
        first, stop = bisect_left(entries, scan.above), bisect_left(entries, scan.below)
        start = max(first, stop - scan.entry_count)
        return Window(entries[start:stop][::-1], entries[start] if start > first else None)

    async def _read_values(self, scan: WindowReader) -> None:
        self._has_read_values = True
        ranges = [(self.value_index_key, *bounds) for bounds in self.value_bounds]
        pages = await scan.read_ranges(ranges, MAX_SORTED_ENTRIES // len(ranges))
        if not any(is_truncated for _, is_truncated in pages):
            entries = self.to_run_entries(list(chain.from_iterable(page for page, _ in pages)))
            self._sorted_entries = sorted(entries)


@dataclass(slots=True)
class Union:
    plans: Sequence[Plan]

    async def read_window(self, scan: WindowReader) -> Window:
        windows = [await plan.read_window(scan) for plan in self.plans]
        horizon = scan.find_nearest(window.horizon for window in windows)
        entries = scan.sort_within(chain.from_iterable(w.entries for w in windows), horizon)
        return Window(entries, horizon, frozenset().union(*(w.unverified for w in windows)))


@dataclass(slots=True)
class Intersection:
    """Follows the operand whose window reaches furthest, so the others skip what it lacks.

    Beyond the others' windows it returns some entries unverified, because reading those runs is
    cheaper than scanning a dense index up to each of them.
    """

    plans: Sequence[Plan]

    async def read_window(self, scan: WindowReader) -> Window:
        windows = [await plan.read_window(scan) for plan in self.plans]
        if exhausted := [window for window in windows if window.horizon is None]:
            leader = min(exhausted, key=lambda window: len(window.entries))
        else:
            leader = (min if scan.descending else max)(windows, key=lambda w: w.horizon or b"")
        entries, horizon = leader.entries, leader.horizon
        for window in windows:
            if window is not leader:
                known = set(window.entries)
                entries = [
                    e for e in entries if e in known or not scan.is_within(e, window.horizon)
                ]
        nearest = scan.find_nearest(window.horizon for window in windows)
        start = bisect_left(entries, True, key=lambda entry: not scan.is_within(entry, nearest))
        stop = start + scan.entry_count // ENTRIES_PER_RUN_READ
        if stop < len(entries):
            entries, horizon = entries[:stop], entries[stop - 1]
        unverified = frozenset(entries[start:]).union(*(window.unverified for window in windows))
        if removed := await self._list_removed_entries(scan, windows[0]):
            entries = scan.sort_within(chain(entries, removed), horizon)
        return Window(entries, horizon, unverified.union(removed))

    async def _list_removed_entries(self, scan: WindowReader, first: Window) -> list[bytes]:
        """A run that continues as new between two operands' reads has another entry in each."""
        current = await self.plans[0].read_window(scan)
        removed = set(first.entries).difference(current.entries)
        return [entry for entry in removed if scan.is_within(entry, current.horizon)]
