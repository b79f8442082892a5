"""The changes of one workflow since its last commit."""

from typing import NamedTuple

from msgspec import Struct

from perdure.shared.protocol.messages import AnyMessage
from perdure.shared.protocol.requests import Reply
from perdure.shared.protocol.state import Run


class StreamChanges(NamedTuple):
    previous_entry_count: int
    previous_discard_count: int
    entries: list[bytes]
    discards: list[bytes]


class PendingChanges(Struct):
    """What the next commit writes, and what is sent after it succeeds."""

    item_keys: dict[int, None] = {}
    is_run_changed: bool = False
    events: list[bytes] = []  # of the current run, until `flush_events` moves them to `appends`
    appends: list[tuple[str, int, list[bytes]]] = []  # run id, previous history length, events
    dropped_histories: tuple[tuple[str, int], ...] = ()  # key, length
    fields: dict[tuple[str, str], bytes | None] = {}  # by table key and field; None deletes
    index_entries: dict[tuple[str, bytes], bool] = {}  # by index key and entry; False removes
    saved_replies: dict[str, Reply] = {}  # includes those that were read for this batch
    saved_record_ids: dict[str, None] = {}  # of the `saved_replies` that this batch writes
    messages: list[tuple[str, AnyMessage]] = []
    result_acks: list[tuple[str, int]] = []  # member, nonce
    closed_runs: tuple[Run, ...] = ()
    streams: dict[tuple[str, str], StreamChanges] | None = None  # by run id and name
    feed_index: int | None = None  # of the first of `appends`, if the shard has an event feed

    @property
    def has_records(self) -> bool:
        """Whether it changes a deduplication record or a past run."""
        return bool(self.saved_record_ids or self.fields)
