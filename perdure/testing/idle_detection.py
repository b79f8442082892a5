"""Detects that a test is idle: it is doing nothing except waiting for a workflow."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

from perdure.shared.protocol.requests import AnyRequest, AwaitResult, Reply
from perdure.shared.runtime import Runtime
from perdure.shared.transport import Transport
from perdure.starter.rpc.rpc_client import RpcClient, waits_for_workflow

# If only a background task waits for a workflow, the test is idle after this long without a call.
BACKGROUND_IDLE_DELAY_S = 2.0


class TrackingRpcClient(RpcClient):
    def __init__(self, transport: Transport, runtime: Runtime) -> None:
        super().__init__(transport, runtime)
        self.tracked_calls: dict[str, tuple[AnyRequest, asyncio.Task[Any]]] = {}
        self._commit_waiters: dict[str, asyncio.Future[None]] = {}  # by a tracked request id
        self._test_task = asyncio.current_task()
        self._all_callers = WeakSet[asyncio.Task[Any]]()
        self._last_change_s = 0.0
        self._is_test_idle = False

    async def send_request(self, request: AnyRequest) -> Reply:
        with self._track_call(request):
            return await super().send_request(request)

    async def wait_for_commit(self, workflow_id: str, is_committed: asyncio.Event) -> None:
        """Counts as a wait for the workflow. It needs no timeout, because no message is lost."""
        request = AwaitResult(self.generate_id(), workflow_id)
        self._commit_waiters[request.request_id] = aborted = asyncio.Future[None]()
        committed: asyncio.Future[Any] = asyncio.ensure_future(is_committed.wait())
        try:
            with self._track_call(request):
                await asyncio.wait([committed, aborted], return_when=asyncio.FIRST_COMPLETED)
        finally:
            committed.cancel()
            del self._commit_waiters[request.request_id]
        if aborted.done():
            aborted.result()

    def abort_call(self, request_id: str, error: Exception) -> None:
        if (aborted := self._commit_waiters.get(request_id)) and not aborted.done():
            aborted.set_exception(error)
        super().abort_call(request_id, error)

    @contextmanager
    def _track_call(self, request: AnyRequest) -> Iterator[None]:
        task = asyncio.current_task()
        assert task is not None
        self._all_callers.add(task)
        self.tracked_calls[request.request_id] = (request, task)
        self._record_change()
        try:
            yield
        finally:
            del self.tracked_calls[request.request_id]
            self._record_change()

    @property
    def unchanged_s(self) -> float:
        """The time since a call last started or finished."""
        return asyncio.get_running_loop().time() - self._last_change_s

    def is_test_idle(self) -> bool:
        """False while the test may still send a signal, whose deadline must not be skipped to."""
        if not self._is_test_idle and self.tracked_calls:
            if not all(waits_for_workflow(request) for request, _ in self.tracked_calls.values()):
                return False
            self._is_test_idle = self.unchanged_s > BACKGROUND_IDLE_DELAY_S or self._is_blocked()
        return self._is_test_idle

    def _record_change(self) -> None:
        self._last_change_s = asyncio.get_running_loop().time()
        self._is_test_idle = False

    def _is_blocked(self) -> bool:
        """Whether the test awaits a call, perhaps indirectly, and none of its tasks is sleeping."""
        callers = {task for _, task in self.tracked_calls.values()}
        if callers == {self._test_task}:
            return True
        if self._test_task is None or self._test_task.done():
            # A fixture created the environment, so the test is one of the tasks that made a call.
            return not any(map(_is_sleeping, self._all_callers - callers))
        sleeping_tasks = filter(_is_sleeping, asyncio.all_tasks() - callers)
        is_awaited = self._is_awaited_by_test
        return any(map(is_awaited, callers)) and not any(map(is_awaited, sleeping_tasks))

    def _is_awaited_by_test(self, future: asyncio.Future[Any]) -> bool:
        graphs = [graph] if (graph := asyncio.capture_call_graph(future, limit=0)) else []
        for graph in graphs:
            if graph.future is self._test_task:
                return True
            graphs += graph.awaited_by
        return False


def _is_sleeping(task: asyncio.Task[Any]) -> bool:
    graph = asyncio.capture_call_graph(task)
    frames = graph.call_stack if graph else ()
    return any(entry.frame.f_code is asyncio.sleep.__code__ for entry in frames)
