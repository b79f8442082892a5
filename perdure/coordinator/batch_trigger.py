"""Wakes the batch loop, and records which periodic work the next batch must do."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from perdure.coordinator.cluster.shard import NEVER_MS
from perdure.coordinator.state.batch_context import BatchContext

MIN_STALL_MS = 50


@dataclass(slots=True)
class BatchTrigger:
    context: BatchContext
    is_requested: bool = False
    is_maintenance_due: bool = False
    is_rebalance_due: bool = False
    is_outbox_resend_due: bool = False
    is_renewal_due: bool = False  # a commit on every shard
    waiter: asyncio.Future[None] | None = None  # pending while the batch loop is idle
    on_idle: Callable[[], None] | None = None  # called whenever it becomes idle
    _timer: asyncio.TimerHandle | None = None
    _timer_ms: int = NEVER_MS

    def request_batch(self) -> None:
        self.is_requested = True
        if self.waiter is not None and not self.waiter.done():
            self.waiter.set_result(None)

    def set_timer(self, due_ms: int, now_ms: int) -> None:
        # A later deadline is left to the next heartbeats' batches, which also notice a clock jump.
        horizon_ms = now_ms + 2_000 * self.context.runtime.timing.heartbeat_interval_s
        if due_ms < min(self._timer_ms, horizon_ms):
            self.cancel_timer()
            delay_s, self._timer_ms = (due_ms - now_ms) / 1000, due_ms
            self._timer = asyncio.get_running_loop().call_later(delay_s, self._handle_timer)

    def cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _handle_timer(self) -> None:
        if (now_ms := self.context.runtime.now_ms()) > self._timer_ms + MIN_STALL_MS:
            self.context.stall_range_ms = range(self._timer_ms, now_ms)
        self._timer_ms = NEVER_MS
        self.request_batch()
