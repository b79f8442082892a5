"""A reader's position in a stream, and its text form."""

import re
from zlib import crc32

from msgspec import Struct

from perdure.shared.errors import InvalidCursor

_CURSOR_PATTERN = re.compile(r"([0-9A-Za-z]+)-([0-9]{1,12})-([0-9]{1,12})-([0-9]{1,12})-\w{8}")


class Position(Struct):
    """It determines exactly which items of the run a reader has."""

    run_id: str
    entry_index: int = 0
    item_count: int = 0  # how many items of that entry the reader has
    discard_count: int = 0  # how many of the run's discards it has applied


class CursorCodec:
    """A cursor ends with a checksum, which includes the workflow id and the stream's name."""

    def __init__(self, workflow_id: str, name: str) -> None:
        self._label = f"stream {name!r} of workflow {workflow_id!r}"
        self._seed = crc32(f"{len(name)}:{name}{workflow_id}".encode())

    def encode_position(self, position: Position) -> str:
        text = (
            f"{position.run_id}-{position.entry_index}-{position.item_count}-"
            f"{position.discard_count}"
        )
        return f"{text}-{crc32(text.encode(), self._seed):08x}"

    def decode_cursor(self, cursor: str) -> Position:
        if isinstance(cursor, str) and (match := _CURSOR_PATTERN.fullmatch(cursor)):
            position = Position(match[1], int(match[2]), int(match[3]), int(match[4]))
            if self.encode_position(position) == cursor:
                return position
        raise self.build_error(cursor, "expected the cursor of one of its items")

    def build_error(self, cursor: object, reason: str) -> InvalidCursor:
        return InvalidCursor(f"the cursor {cursor!r:.100} is invalid for {self._label}: {reason}")
