"""Durable timers, which implement `loop.call_later` and so every sleep and timeout."""

import math
from typing import Any

from perdure.decider.event_loop.loop import Handle
from perdure.decider.replay.decision_buffer import DecisionBuffer
from perdure.decider.replay.pending_decisions import PendingDecision
from perdure.shared.protocol.decisions import CancelTimer, StartTimer
from perdure.shared.protocol.events import Event, StartTimerFailed
from perdure.shared.protocol.limits import MAX_DURATION_MS


class Timer(Handle):
    __slots__ = ("_buffer", "_deadline_s", "pending")

    def __init__(self, buffer: DecisionBuffer, delay_s: float, *handle_args: Any) -> None:
        super().__init__(*handle_args)
        self._buffer = buffer
        self._deadline_s = buffer.loop.time() + delay_s
        self.pending: PendingDecision | None = None  # set while the durable timer is open
        if delay_s <= 0:
            buffer.loop.ready.append(self)
        elif delay_s * 1000 <= MAX_DURATION_MS:  # a longer timer, such as infinity, never fires
            # The delay may have floating-point error, which must not round up by a millisecond.
            duration_ms = max(1, math.ceil(round(delay_s * 1000, 2)))
            decision = StartTimer(str(next(buffer.timer_ids)), duration_ms)
            self.pending = PendingDecision(
                decision, self._handle_event, has_generated_id=True, records_variables=True
            )
            buffer.add(self.pending)

    def when(self) -> float:
        return self._deadline_s

    def cancel(self) -> None:
        if (pending := self.pending) is not None:
            self._buffer.add(PendingDecision(CancelTimer(pending.get_id()), cancelled_step=pending))
            self.pending = None
        super().cancel()

    def _handle_event(self, event: Event) -> None:
        if self.pending is None:
            return
        if type(event) is StartTimerFailed:
            message = f"timer {event.timer_id} was rejected: {event.cause}"
            self._buffer.loop.abort(message, event.type)
        self.pending = None
        self._buffer.loop.ready.append(self)
