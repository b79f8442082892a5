"""Prevents the start of a task that a coordinator may already have given to another worker."""

import asyncio
from collections.abc import Callable

from perdure.shared.runtime import Timing

SUSPENSION_S = 0.25  # long enough to read the messages that were buffered during a pause
NONCES_PER_GENERATION = 20_000


class StartGuard:
    def __init__(self, timing: Timing, on_resume: Callable[[], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._on_resume = on_resume
        # Coordinators send a heartbeat each interval, and count the member timeout in intervals.
        self._max_silence_s = timing.member_timeout_s - 2 * timing.heartbeat_interval_s
        self._received_at_s = self._loop.time()
        self._resume_timer: asyncio.TimerHandle | None = None
        self._ended_nonces: set[int] = set()
        self._older_ended_nonces: set[int] = set()

    def record_message(self) -> None:
        """After a silence, the worker may have been declared dead, and its messages be obsolete."""
        now_s = self._loop.time()
        if now_s - self._received_at_s > self._max_silence_s:
            self.close()
            self._resume_timer = self._loop.call_later(SUSPENSION_S, self._resume)
        self._received_at_s = now_s

    def is_suspended(self) -> bool:
        is_silent = self._loop.time() - self._received_at_s > self._max_silence_s
        return is_silent or self._resume_timer is not None

    def record_end(self, nonce: int) -> None:
        """A task can arrive after its cancellation, and a duplicate after its result."""
        self._ended_nonces.add(nonce)
        if len(self._ended_nonces) > NONCES_PER_GENERATION:
            self._older_ended_nonces, self._ended_nonces = self._ended_nonces, set()

    def has_ended(self, nonce: int) -> bool:
        return nonce in self._ended_nonces or nonce in self._older_ended_nonces

    def close(self) -> None:
        if self._resume_timer is not None:
            self._resume_timer.cancel()

    def _resume(self) -> None:
        self._resume_timer = None
        self._on_resume()
