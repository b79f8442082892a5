"""Builds the index plans for a `where` condition, an id prefix and retrying runs."""

from bisect import bisect_right
from functools import partial
from itertools import chain

from perdure.shared.protocol import keys
from perdure.shared.protocol import search_indexes as indexes
from perdure.starter.visibility.expressions import Condition, Interval, Junction
from perdure.starter.visibility.index_plans import (
    FilteredScan,
    IndexScan,
    Intersection,
    Plan,
    RangeScan,
    Union,
)


def plan_condition(condition: Condition) -> Plan:
    if isinstance(condition, Junction):
        operands = list(map(plan_condition, condition.operands))
        return Intersection(operands) if condition.is_and else Union(operands)
    name, intervals = condition.name, condition.intervals
    value_index_key = indexes.build_value_index_key(name)
    if condition.is_equality:  # the entries of one value are in order of start time
        return IndexScan([value_index_key], [low + b"\0" for low, _ in intervals])
    select_entries = partial(_select_by_value, intervals)
    by_time = FilteredScan(indexes.build_attribute_index_key(name), select_entries)
    return RangeScan(by_time, value_index_key, intervals, indexes.convert_value_entries)


def plan_id_prefix(prefix: str) -> Plan:
    by_time = FilteredScan(keys.ALL_RUNS_INDEX, partial(select_by_id, prefix, ""))
    bounds = prefix.encode(), prefix.encode() + 2 * indexes.SEPARATOR
    return RangeScan(by_time, indexes.ID_INDEX, [bounds], indexes.convert_id_entries)


def plan_retrying() -> Plan:
    return FilteredScan(indexes.RETRYING_INDEX, indexes.convert_retrying_entries)


def select_by_id(prefix: str, substring: str, run_entries: list[bytes]) -> list[bytes]:
    id_start = indexes.RUN_KEY_BYTES
    if text := prefix.encode():
        run_entries = [entry for entry in run_entries if entry.startswith(text, id_start)]
    if text := substring.encode():
        run_entries = [entry for entry in run_entries if entry.find(text, id_start) >= 0]
    return run_entries


def _select_by_value(intervals: tuple[Interval, ...], entries: list[bytes]) -> list[bytes]:
    bounds = list(chain.from_iterable(intervals))  # a key inside one follows an odd number of these
    rows = [entry.partition(indexes.SEPARATOR) for entry in entries]
    return [run_entry for run_entry, _, key in rows if bisect_right(bounds, key) % 2]
