"""Requests to other workflows and limiters, committed with their cause and resent until answered.

At most one batch per receiver is unacknowledged, which preserves the order of requests.
"""

from collections.abc import Iterator

from msgspec import Struct

from perdure.shared.protocol.messages import OutboxBatch
from perdure.shared.protocol.requests import CompletionNotification
from perdure.shared.protocol.state import OutboxEntry

MAX_BATCH_ENTRIES = 1_000
MAX_BATCH_BYTES = 2 * 1024 * 1024


class Outbox(Struct):
    workflow_id: str
    entries: dict[str, dict[int, OutboxEntry]] = {}  # by receiver, then by key in creation order
    sent_ms: dict[str, int] = {}  # for each receiver that has an unacknowledged batch
    ready_receivers: dict[str, None] = {}  # the other receivers

    def add(self, entry: OutboxEntry) -> None:
        receiver = entry.request.workflow_id
        self.entries.setdefault(receiver, {})[entry.key] = entry
        if receiver not in self.sent_ms:
            self.ready_receivers[receiver] = None

    def remove(self, entry: OutboxEntry) -> None:
        receiver = entry.request.workflow_id
        del self.entries[receiver][entry.key]
        if not self.entries[receiver]:
            del self.entries[receiver]
            self.sent_ms.pop(receiver, None)
            self.ready_receivers.pop(receiver, None)

    def acknowledge_batch(self, receiver: str) -> None:
        if self.sent_ms.pop(receiver, None) is not None:
            self.ready_receivers[receiver] = None

    def take_batches(
        self, now_ms: int, resend_before_ms: int, entry_sizes: dict[int, int], is_stopping: bool
    ) -> Iterator[OutboxBatch]:
        """Yields a batch for each receiver that is ready, or was last sent one before that time.

        With `is_stopping`, attempts of a closed run may still be running. Its parent could start a
        compensation, so the notification of the close, and every later request, is withheld.
        """
        receivers, self.ready_receivers = self.ready_receivers, {}
        if resend_before_ms:
            for receiver, sent_ms in self.sent_ms.items():
                if not resend_before_ms <= sent_ms <= now_ms:
                    receivers[receiver] = None
        for receiver in receivers:
            batch, size_bytes = OutboxBatch(self.workflow_id, receiver, []), 0
            for key, entry in self.entries[receiver].items():
                if is_stopping and type(entry.request) is CompletionNotification:
                    break
                batch.requests.append(entry.request)
                size_bytes += entry_sizes.get(key, 0)
                if len(batch.requests) == MAX_BATCH_ENTRIES or size_bytes > MAX_BATCH_BYTES:
                    break
            if batch.requests:
                self.sent_ms[receiver] = now_ms
                yield batch
            else:
                self.ready_receivers[receiver] = None
