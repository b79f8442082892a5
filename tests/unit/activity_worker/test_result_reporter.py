from types import SimpleNamespace

import pytest

from perdure.activity_worker.reporting import result_reporter
from perdure.shared.protocol.messages import AttemptResult
from perdure.shared.protocol.value_types import TaskToken
from tests.support.polling import wait_until


@pytest.fixture
def sent_nonces():
    return []


@pytest.fixture
def send_results(sent_nonces):
    router = SimpleNamespace(send=lambda _, result: sent_nonces.append(result.task_token.nonce))
    reporter = result_reporter.ResultReporter(router)

    def send_results(nonces, may_buffer):
        for nonce in nonces:
            reporter.send(AttemptResult(TaskToken("w", 1, nonce), "completed", 0), may_buffer)

    return send_results


async def test_buffered_results_precede_the_next_unbuffered_one(send_results, sent_nonces):
    send_results([1, 2], may_buffer=True)
    assert sent_nonces == []
    send_results([3], may_buffer=False)
    assert sent_nonces == [1, 2, 3]


async def test_buffering_is_bounded_in_count_and_in_time(send_results, sent_nonces):
    nonces = list(range(result_reporter.MAX_BUFFERED_RESULTS + 2))
    send_results(nonces, may_buffer=True)
    assert sent_nonces == nonces[:-1]
    await wait_until(lambda: sent_nonces == nonces)
