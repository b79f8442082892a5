"""Resends each attempt's result until a coordinator acknowledges that it is committed."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from perdure.shared.backoff import retry_with_backoff
from perdure.shared.errors import Unavailable
from perdure.shared.messaging.router import Router
from perdure.shared.payloads.payload_processor import PayloadProcessor
from perdure.shared.protocol.messages import ActivityTask, AppendToStreams, AttemptResult
from perdure.shared.protocol.value_types import FailureInfo

logger = logging.getLogger("perdure")

MAX_BUFFERED_RESULTS = 128
MAX_BUFFERING_S = 0.01


class ResultReporter:
    def __init__(self, router: Router) -> None:
        self._router = router
        self.unacked: dict[int, AttemptResult] = {}  # by nonce
        self._overdue_nonces: list[int] = []
        self._buffered: list[AttemptResult] = []
        self._flush_timer: asyncio.TimerHandle | None = None

    def send(self, result: AttemptResult, may_buffer: bool = False) -> None:
        """With `may_buffer`, more results are about to follow, and can share its commit."""
        self.unacked[result.task_token.nonce] = result
        if may_buffer and len(self._buffered) < MAX_BUFFERED_RESULTS:
            self._buffered.append(result)
            if self._flush_timer is None:
                loop = asyncio.get_running_loop()
                self._flush_timer = loop.call_later(MAX_BUFFERING_S, self.flush)
            return
        if self._buffered:
            self.flush()
        self._router.send(result.task_token.workflow_id, result)

    def flush(self) -> None:
        if self._flush_timer is not None:
            self._flush_timer.cancel()
        results, self._buffered, self._flush_timer = self._buffered, [], None
        for result in results:
            self._router.send(result.task_token.workflow_id, result)

    def handle_ack(self, nonces: list[int]) -> None:
        for nonce in nonces:
            self.unacked.pop(nonce, None)

    def resend_results(self, resend_all: bool) -> None:
        # A result is overdue if the previous call saw it too, which saves a timestamp per result.
        for nonce in self.unacked if resend_all else self._overdue_nonces:
            if (result := self.unacked.get(nonce)) is not None:
                self._router.send(result.task_token.workflow_id, result)
        self._overdue_nonces = list(self.unacked)


async def encode_result(result: AttemptResult, processor: PayloadProcessor) -> AttemptResult:
    """Returns `result` with encoded payloads, or a non-retryable failure if encoding fails."""
    try:
        return await retry_while_unavailable(processor.encode_payloads, result)
    except Exception as error:
        logger.exception("cannot encode a result for workflow %r", result.task_token.workflow_id)
        # The exception's message is omitted, because it might quote the unencoded payload.
        message = "the payload codec or the blob store refused the outcome; see the worker's log"
        failure = FailureInfo(type(error).__name__, message, retryable=False)
        return AttemptResult(result.task_token, "failed", result.elapsed_ms, None, failure)


async def retry_while_unavailable[T: (ActivityTask, AppendToStreams, AttemptResult)](
    convert_payloads: Callable[[T, str], Awaitable[T]], message: T
) -> T:
    """Encodes or decodes the payloads of `message`, retrying through blob store outages."""
    return await retry_with_backoff(
        lambda: convert_payloads(message, message.task_token.workflow_id),
        Unavailable,
        initial_delay_s=0.5,
        max_delay_s=2.0,
        on_retry=lambda error: logger.warning("%s; retrying", error),
    )
