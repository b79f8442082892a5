"""Reads a fork's source history before the request enters the inbox, so no batch waits for it."""

import asyncio
import logging
from collections.abc import Container, Iterable

from msgspec.structs import astuple

from perdure.coordinator.inbox import Inbox
from perdure.coordinator.internal_messages import PrefetchedFork
from perdure.shared.protocol.events import AnyEvent
from perdure.shared.protocol.messages import AnyMessage
from perdure.shared.protocol.requests import AnyRequest, Fork, Request
from perdure.shared.protocol.state import Run
from perdure.shared.protocol.value_types import RunRef
from perdure.shared.storage.store_reader import StoreReader
from perdure.shared.store import StoreError

logger = logging.getLogger("perdure")

# A prefetch counts from its first read until a batch has applied it, so this also bounds memory.
MAX_CONCURRENT_PREFETCHES = 4

type ForkSource = tuple[Run | None, list[AnyEvent]]


class ForkPrefetcher:
    def __init__(self, reader: StoreReader, inbox: Inbox) -> None:
        self.tasks: set[asyncio.Task[None]] = set()
        self.batch_finished = asyncio.Event()
        self._reader = reader
        self._inbox = inbox
        self._semaphore = asyncio.Semaphore(MAX_CONCURRENT_PREFETCHES)
        # By sender and workflow id, then by request id in order of arrival.
        self._withheld: dict[tuple[str, str], dict[str, AnyRequest]] = {}

    def withhold_forks(self, sender: str, messages: list[AnyMessage]) -> list[AnyMessage]:
        """Returns the messages that may enter the inbox now.

        The sender's other requests to a fork's workflow are withheld too, to keep their order.
        """
        if not self._withheld and Fork not in map(type, messages):
            return messages
        for message in messages:
            if type(message) is not Fork or self._inbox.has_request(sender, message):
                continue
            if (key := (sender, message.workflow_id)) not in self._withheld:
                self._withheld[key] = {}
                task = asyncio.create_task(self._prefetch_sources(*key))
                self.tasks.add(task)
                task.add_done_callback(self.tasks.discard)
        passed = []
        for message in messages:
            if isinstance(message, Request) and (sender, message.workflow_id) in self._withheld:
                self._withheld[sender, message.workflow_id].setdefault(message.request_id, message)
            else:
                passed.append(message)
        return passed

    async def _prefetch_sources(self, sender: str, workflow_id: str) -> None:
        """If a read fails, the withheld requests are dropped, and their sender resends them."""
        async with self._semaphore:
            requests = self._withheld[sender, workflow_id].values()
            sources: dict[RunRef, ForkSource] = {}
            try:
                # More requests can be withheld during each read.
                while ref := _find_unread_source(requests, sources):
                    sources[ref] = await self._read_source(ref)
            except Exception as error:
                if not isinstance(error, StoreError):
                    logger.exception("cannot read the source run of fork %r", workflow_id)
                return
            finally:
                del self._withheld[sender, workflow_id]
            self._inbox.put(sender, [_attach_source(request, sources) for request in requests])
            while any(self._inbox.has_request(sender, request) for request in requests):
                self.batch_finished.clear()
                await self.batch_finished.wait()

    async def _read_source(self, ref: RunRef) -> ForkSource:
        run = await self._reader.get_run(ref.workflow_id, ref.run_id)
        if run is None:
            return None, []
        history: list[AnyEvent] = []
        pages = self._reader.iter_history_pages(ref.workflow_id, ref.run_id, 1, run.last_event_id)
        async for page in pages:
            history += page
            await asyncio.sleep(0)  # an embedded store may answer without yielding to the loop
        # The history ends early if the run was deleted between two reads.
        return (run, history) if len(history) == run.last_event_id else (None, [])


def _find_unread_source(requests: Iterable[AnyRequest], read: Container[RunRef]) -> RunRef | None:
    refs = (request.source for request in requests if type(request) is Fork)
    return next((ref for ref in refs if ref not in read), None)


def _attach_source(request: AnyRequest, sources: dict[RunRef, ForkSource]) -> AnyRequest:
    if type(request) is not Fork:
        return request
    source_run, history = sources[request.source]
    return PrefetchedFork(*astuple(request), source_run=source_run, history=history)
