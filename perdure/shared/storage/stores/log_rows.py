"""The row format of a log in an SQL store: (the log's length after the row, packed entries)."""

from collections.abc import Iterable, Iterator

import msgspec

LOG_ROW_BYTES = 32 * 1024  # so that reading a page of a log never decodes much more than the page

type LogRow = tuple[int, bytes]

_pack = msgspec.msgpack.Encoder().encode
_unpack = msgspec.msgpack.Decoder(list[bytes]).decode


def pack_log_rows(length: int, entries: list[bytes]) -> Iterator[LogRow]:
    """Yields the rows that append `entries` to a log of `length` entries."""
    if entries and sum(map(len, entries)) <= LOG_ROW_BYTES:
        yield length + len(entries), _pack(entries)
        return
    start = row_bytes = 0
    for stop, entry in enumerate(entries, 1):
        row_bytes += len(entry)
        if row_bytes >= LOG_ROW_BYTES or stop == len(entries):
            yield length + stop, _pack(entries[start:stop])
            start, row_bytes = stop, 0


def unpack_log_rows(rows: Iterable[LogRow], start: int, stop: int) -> list[bytes]:
    """Returns the entries `[start:stop]`. `rows` are in order, and are read only up to `stop`."""
    result: list[bytes] = []
    for row_stop, packed in rows:
        entries = _unpack(packed)
        row_start = row_stop - len(entries)
        result += entries[max(start - row_start, 0) : max(stop - row_start, 0)]
        if row_stop >= stop:
            break
    return result
