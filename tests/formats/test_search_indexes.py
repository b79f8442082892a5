"""Pins the entries of the search indexes, because a deletion must compute the stored ones again."""

from datetime import UTC, datetime

from perdure.shared.protocol import search_indexes
from perdure.shared.protocol.attributes import encode_sort_key, to_stored_value
from perdure.shared.protocol.state import Run
from perdure.shared.protocol.value_types import RunSpec


def test_keys_and_entries_are_unchanged():
    run = Run("w", "e" * 16, RunSpec("order", attributes=(("a", "x"),)), 7, "")
    run_key = b"000000000000007" + b"e" * 16
    assert search_indexes.list_index_entries(run)[-3:] == [
        ("runs:id", b"w\xff" + bytes(7) + b"\7" + b"\xee" * 8),
        ("runs:attribute:a", run_key + b"w\xffsx"),
        ("runs:value:a", b"sx\0" + run_key + b"w"),
    ]
    assert search_indexes.build_retrying_entry(run, 5) == ("runs:retrying", run_key + b"w\xff5")
    assert search_indexes.build_value_term("a", b"sx") == "runs:value:a:sx"


def test_sort_keys_are_unchanged():
    values = True, "\0\1", -1.5, 2**53 + 1, datetime(2030, 1, 1, tzinfo=UTC)
    assert [encode_sort_key(to_stored_value("value", value)) for value in values] == [
        b"b1",
        b"s\1\1\1\2",
        b"n4008000000000000800",
        b"nc340000000000000801",
        b"t2030-01-01T00:00:00.000000+00:00",
    ]
