from perdure.coordinator.inbox import Inbox
from perdure.shared.protocol.messages import AttemptResult, CapacityAvailable
from perdure.shared.protocol.requests import Pause
from perdure.shared.protocol.value_types import TaskToken


def build_requests(prefix, count):
    return [Pause(f"{prefix}{number}", f"workflow-{prefix}{number}") for number in range(count)]


def test_a_duplicate_is_dropped_only_while_the_request_is_queued():
    inbox, requests = Inbox(), build_requests("a", 3)
    inbox.put("a", requests)
    inbox.put("a", requests)
    assert [message for _, message in inbox.take_batch(100)] == requests
    inbox.put("a", requests)
    assert len(inbox.take_batch(100)) == 3


def test_a_burst_delays_neither_reports_nor_other_senders_and_is_not_starved():
    inbox = Inbox()
    inbox.put("burst", build_requests("a", 1000))
    inbox.put("other", build_requests("b", 1))
    inbox.put("worker", [CapacityAvailable()] * 1000)
    senders = [sender for sender, _ in inbox.take_batch(64)]
    assert [senders.count(sender) for sender in ("worker", "other", "burst")] == [64, 1, 3]


def test_one_senders_requests_to_one_workflow_share_a_batch():
    inbox = Inbox()
    inbox.put("a", [Pause(str(number), "same") for number in range(10)] + build_requests("a", 5))
    assert len(inbox.take_batch(2)) == 10


def test_duplicate_results_do_not_accumulate():
    inbox = Inbox()
    results = [AttemptResult(TaskToken("a", key, key), "completed", 0) for key in range(1_000)]
    for _ in range(100):
        inbox.put("worker", results)
    messages = [message for _, message in inbox.take_batch(100_000)]
    assert messages[:1_000] == results
    assert len(messages) < 7_000
