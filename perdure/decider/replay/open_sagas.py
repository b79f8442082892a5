"""Tracks a run's open sagas, so that it does not close before their compensations have run."""

import asyncio
from collections.abc import Callable, Container
from contextlib import suppress
from typing import Any, NamedTuple

from perdure.shared.errors import CompensationFailed


class OpenSaga(NamedTuple):
    task: Any  # that entered it
    list_compensations: Callable[[], list[str]]
    inner_tasks: Container[object]  # those created inside its block


class OpenSagas:
    def __init__(self) -> None:
        self.is_run_closing = False
        self.compensating: set[object] = set()
        self.failure: CompensationFailed | None = None  # with which the run must fail
        self._sagas: dict[object, OpenSaga] = {}
        self._changed = asyncio.Event()

    def add(
        self, saga: object, list_compensations: Callable[[], list[str]], tasks: Container[object]
    ) -> None:
        self._sagas[saga] = OpenSaga(asyncio.current_task(), list_compensations, tasks)
        self._changed.set()

    def record_failure(self, error: CompensationFailed) -> None:
        if self.is_run_closing:  # `run` has ended, so it cannot receive the error
            self.failure = self.failure or error

    def remove(self, saga: object) -> None:
        self._sagas.pop(saga, None)
        self.compensating.discard(saga)
        self._changed.set()

    def list_enclosing_compensations(self, main_task: object) -> list[str]:
        """Returns the names of those of the sagas that enclose `main_task` or the current task."""
        current_task = asyncio.current_task()
        return [
            name
            for saga, (task, list_compensations, inner_tasks) in self._sagas.items()
            if task in (main_task, current_task) or current_task in inner_tasks
            if saga not in self.compensating
            for name in list_compensations()
        ]

    async def wait_for_compensations(self, cancel_all: bool, cancel_open: bool = False) -> None:
        """Waits for the sagas that are compensating or cancelled.

        `cancel_open` also cancels and waits for those that are open now, and `cancel_all` for all.
        """
        self.is_run_closing = True
        selected = self._sagas if cancel_all else set(self._sagas if cancel_open else ())
        while self._cancel_and_check_pending(selected):
            self._changed.clear()
            with suppress(asyncio.CancelledError):
                await self._changed.wait()

    def _cancel_and_check_pending(self, selected: Container[object]) -> bool:
        has_pending = False
        for saga, (task, *_) in self._sagas.items():
            if task.done() or task is asyncio.current_task():
                continue  # the saga is in an abandoned generator
            is_ending = saga in self.compensating or task.is_cancelled_by_task()
            if saga in selected and not (is_ending or getattr(task, "shielded", False)):
                task.cancel()
            has_pending = has_pending or saga in selected or is_ending
        return has_pending
