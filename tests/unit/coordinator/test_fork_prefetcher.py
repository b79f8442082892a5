import asyncio

import pytest

from perdure.coordinator.fork_prefetcher import MAX_CONCURRENT_PREFETCHES, ForkPrefetcher
from perdure.coordinator.inbox import Inbox
from perdure.shared.protocol.requests import Fork, Pause
from perdure.shared.protocol.state import Run
from perdure.shared.protocol.value_types import RunRef, RunSpec
from perdure.shared.store import StoreError
from tests.support.polling import wait_until

SOURCE = RunRef("source", "run")
FORK = Fork("fork", "copy", SOURCE, 1)


class FakeReader:
    """Has one run of two events, whose history is read once `is_unblocked` is set."""

    def __init__(self):
        self.is_unblocked = asyncio.Event()
        self.pages = [["first"], ["second"]]
        self.read_count = 0

    async def get_run(self, workflow_id, run_id):
        self.read_count += 1
        return Run(workflow_id, run_id, RunSpec("order"), 0, "start", last_event_id=2)

    async def iter_history_pages(self, *_):
        await self.is_unblocked.wait()
        for page in self.pages:
            if isinstance(page, Exception):
                raise page
            yield page


class Harness:
    def __init__(self):
        self.reader, self.inbox = FakeReader(), Inbox()
        self.prefetcher = ForkPrefetcher(self.reader, self.inbox)

    def receive(self, *messages, sender="client"):
        self.inbox.put(sender, self.prefetcher.withhold_forks(sender, list(messages)))

    def take_batch(self):
        batch = [message for _, message in self.inbox.take_batch(100)]
        self.prefetcher.batch_finished.set()
        return batch

    async def finish_reads(self):
        self.reader.is_unblocked.set()
        await wait_until(lambda: self.inbox or not self.prefetcher.tasks)


async def test_only_the_senders_requests_to_the_forks_workflow_wait_and_keep_their_order():
    harness = Harness()
    before, after, other = Pause("before", "copy"), Pause("after", "copy"), Pause("other", "other")
    harness.receive(before, FORK, other)
    await wait_until(lambda: harness.reader.read_count)
    harness.receive(after, Fork("second fork", "copy", RunRef("source", "second run"), 1))
    harness.receive(after, sender="other client")
    assert harness.take_batch() == [other, after]
    await harness.finish_reads()
    batch = harness.take_batch()
    assert [request.request_id for request in batch] == ["before", "fork", "after", "second fork"]
    assert (batch[1].history, batch[3].source_run.run_id) == (["first", "second"], "second run")


async def test_a_duplicate_causes_no_read_while_the_original_is_withheld_or_queued():
    harness = Harness()
    harness.receive(FORK)
    harness.receive(FORK)
    await harness.finish_reads()
    harness.receive(FORK)
    assert len(harness.take_batch()) == 1
    await wait_until(lambda: not harness.prefetcher.tasks)
    assert harness.reader.read_count == 1


async def test_no_more_histories_are_read_until_a_batch_has_applied_the_earlier_ones():
    harness, fork_count = Harness(), MAX_CONCURRENT_PREFETCHES + 1
    harness.receive(*(Fork(str(number), str(number), SOURCE, 1) for number in range(fork_count)))
    await harness.finish_reads()
    harness.prefetcher.batch_finished.set()  # a batch that took none of them
    await asyncio.sleep(0.05)
    assert len(harness.take_batch()) == harness.reader.read_count == MAX_CONCURRENT_PREFETCHES
    await harness.finish_reads()
    assert len(harness.take_batch()) == 1


async def test_a_source_that_is_deleted_during_the_read_is_reported_as_missing():
    harness = Harness()
    harness.reader.pages.pop()
    harness.receive(FORK)
    await harness.finish_reads()
    [request] = harness.take_batch()
    assert (request.source_run, request.history) == (None, [])


@pytest.mark.parametrize("error", [StoreError("timed out"), ValueError("undecodable")])
async def test_a_failed_read_drops_the_withheld_requests_until_they_are_resent(error, caplog):
    harness, requests = Harness(), (FORK, Pause("after", "copy"))
    harness.reader.pages.append(error)
    harness.receive(*requests)
    await harness.finish_reads()
    assert harness.take_batch() == []
    assert ("cannot read the source run" in caplog.text) is (type(error) is ValueError)
    harness.reader.pages.pop()
    harness.receive(*requests)
    await harness.finish_reads()
    assert len(harness.take_batch()) == 2
