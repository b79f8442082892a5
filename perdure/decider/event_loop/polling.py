"""Suspends a callback that schedules itself on every loop iteration, once it has no effect.

anyio cancels a scope's tasks again until they have all ended. A task that awaits the end of a
cancelled activity ends in a later activation, so the loop would otherwise never become idle.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

type Callback = Callable[..., object]

# Without progress, a callback first runs in its turn, and then only when nothing else is ready.
MAX_EAGER_CALL_COUNT = 4
MAX_CALL_COUNT = 8
MAX_SKIP_COUNT = 50  # After this many iterations, it runs although other callbacks are ready.


@dataclass(slots=True)
class Poll:
    args: tuple[Any, ...] = ()
    progress: object = None
    call_count: int = 0  # since `progress` changed
    skip_count: int = 0


class Poller:
    def __init__(
        self,
        call_soon: Callable[..., Any],
        count_ready: Callable[[], int],
        get_progress: Callable[[], object],
    ) -> None:
        """The value of `get_progress` changes with each decision, and each task's start or end."""
        self._call_soon = call_soon
        self._count_ready = count_ready
        self._get_progress = get_progress
        self._ready_count = 0  # of this object's callbacks
        self._current: tuple[Callback, Poll] | None = None
        self._suspended: list[tuple[Callback, Poll]] = []

    def schedule(self, callback: Callback, args: tuple[Any, ...]) -> Any:
        poll = self._current[1] if self._current and self._current[0] == callback else Poll(args)
        return self._enqueue(callback, poll)

    def resume_all(self) -> None:
        suspended, self._suspended = self._suspended, []
        for callback, poll in suspended:
            self._enqueue(callback, Poll(poll.args))

    def _enqueue(self, callback: Callback, poll: Poll) -> Any:
        self._ready_count += 1
        return self._call_soon(self._run_poll, callback, poll)

    def _run_poll(self, callback: Callback, poll: Poll) -> None:
        self._ready_count -= 1
        if (progress := self._get_progress()) != poll.progress:
            poll.progress, poll.call_count = progress, 0
        is_busy = self._count_ready() > self._ready_count
        if is_busy and poll.call_count >= MAX_EAGER_CALL_COUNT:
            poll.skip_count += 1
            if poll.skip_count < MAX_SKIP_COUNT:
                self._enqueue(callback, poll)
                return
        elif poll.call_count >= MAX_CALL_COUNT:
            self._suspended.append((callback, poll))
            return
        else:
            poll.call_count += 1
        poll.skip_count, self._current = 0, (callback, poll)
        try:
            callback(*poll.args)
        finally:
            self._current = None
