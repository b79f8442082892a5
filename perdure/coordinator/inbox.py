"""The inputs that wait for a batch, and the order in which batches take them.

Reports about dispatched tasks go before requests, so a burst of starts is completed incrementally.
Senders of requests are served round-robin, and a duplicate of a queued request is dropped.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence

from perdure.coordinator.internal_messages import Input, PrefetchedFork, TaskLost
from perdure.shared.protocol.messages import AttemptResult, OutboxBatch
from perdure.shared.protocol.requests import Request

MIN_REQUEST_SHARE = 16  # a batch has room for at least one request per this many inputs
MIN_REPORTS_TO_DEDUPLICATE = 4_096

_REQUEST_TYPES = {*Request.__subclasses__(), PrefetchedFork, OutboxBatch}

type InboxEntry = tuple[str, Input]  # a sender and its message


class Inbox:
    def __init__(self, on_put: Callable[[], object] = lambda: None) -> None:
        self.reports: deque[InboxEntry] = deque()
        self._requests: dict[str, deque[Input]] = defaultdict(deque)  # by sender, in serving order
        self._request_keys: set[Hashable] = set()
        self._deduplication_threshold = MIN_REPORTS_TO_DEDUPLICATE
        self._on_put = on_put

    def __bool__(self) -> bool:
        return bool(self.reports or self._requests)

    def has_request(self, sender: str, request: Request) -> bool:
        return (sender, request.request_id) in self._request_keys

    def put(self, sender: str, messages: Sequence[Input]) -> None:
        for message in messages:
            if type(message) not in _REQUEST_TYPES:
                self.reports.append((sender, message))
            elif (key := _build_key(sender, message)) not in self._request_keys:
                self._request_keys.add(key)
                self._requests[sender].append(message)
        if len(self.reports) > self._deduplication_threshold:
            self._drop_duplicate_reports()
        if messages:
            self._on_put()

    def put_back(self, entries: Sequence[InboxEntry]) -> None:
        for sender, message in reversed(entries):
            if type(message) in _REQUEST_TYPES:
                self._request_keys.add(_build_key(sender, message))
                self._requests[sender].appendleft(message)
            else:
                self.reports.appendleft((sender, message))

    def take_batch(self, batch_size: int) -> list[InboxEntry]:
        reports, requests = self.reports, self._requests
        batch = [reports.popleft() for _ in range(min(batch_size, len(reports)))]
        remaining = max(batch_size - len(batch), batch_size // MIN_REQUEST_SHARE, 1)
        while requests and remaining > 0:
            sender = next(iter(requests))
            queue = requests.pop(sender)
            quota = max(1, remaining // (len(requests) + 1))
            while queue and (quota > 0 or must_share_batch(batch[-1][1], queue[0])):
                message = queue.popleft()
                self._request_keys.discard(_build_key(sender, message))
                batch.append((sender, message))
                quota, remaining = quota - 1, remaining - 1
            if queue:
                requests[sender] = queue
        return batch

    def _drop_duplicate_reports(self) -> None:
        """Results are resent until acknowledged, so a slow coordinator could never catch up."""
        unique: dict[Hashable, InboxEntry] = {}
        for index, entry in enumerate(self.reports):
            sender, message = entry
            if isinstance(message, AttemptResult | TaskLost):
                unique.setdefault((sender, type(message), message.task_token.nonce), entry)
            else:
                unique[index] = entry
        self.reports = deque(unique.values())
        headroom = max(MIN_REPORTS_TO_DEDUPLICATE, len(unique) // 2)
        self._deduplication_threshold = len(unique) + headroom


def must_share_batch(first: Input, second: Input) -> bool:
    """A sender's consecutive requests to one workflow are committed together.

    Otherwise the later ones could be committed after the commit of the earlier ones had failed.
    """
    if isinstance(first, Request) and isinstance(second, Request):
        return first.workflow_id == second.workflow_id
    return False


def _build_key(sender: str, message: Input) -> Hashable:
    if isinstance(message, OutboxBatch):
        return sender, *(request.request_id for request in message.requests[-1:])
    assert isinstance(message, Request)
    return sender, message.request_id
