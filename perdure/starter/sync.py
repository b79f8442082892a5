"""The blocking client. Each method runs its asynchronous counterpart on a background loop.

Only generic methods are written out, for type checkers. mypy cannot match an overload's `*Ts` to
its implementation, which is why they and their counterparts have `type: ignore` comments.
"""

import inspect
from collections.abc import AsyncIterator, Callable, Coroutine, Generator
from contextlib import AbstractAsyncContextManager, closing
from functools import partial, wraps
from typing import Any, Concatenate, Self, Unpack, overload

from perdure.shared import definitions
from perdure.shared.definitions import Duration, Startable, WorkflowClass, WorkflowFunction
from perdure.starter.background_loop import BackgroundLoop, LoopRunner
from perdure.starter.client import Client
from perdure.starter.handle import Handle
from perdure.starter.starts import StartOptions
from perdure.starter.streams.reader import StreamItem, decode_page
from perdure.starter.updates import UpdateHandle
from perdure.starter.visibility.index_plans import INITIAL_SCAN_ENTRIES


class SyncWrapper:
    """Base of the blocking proxies. `delegate` is the asynchronous object."""

    def __init__(self, loop: LoopRunner, delegate: Any) -> None:
        self._loop = loop
        self._delegate = delegate

    def _run_async(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self._loop.run(method(self._delegate, *args, **kwargs))


def wrap_coroutine[**P, T](
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[SyncWrapper, P], T]:
    @wraps(method)
    def call_method(self: SyncWrapper, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._loop.run(method(self._delegate, *args, **kwargs))

    return call_method


def wrap_iterator[**P, T](
    method: Callable[Concatenate[Any, P], AsyncIterator[T]], batch_size: int = 1
) -> Callable[Concatenate[SyncWrapper, P], Generator[T]]:
    @wraps(method)
    def call_method(self: SyncWrapper, /, *args: P.args, **kwargs: P.kwargs) -> Generator[T]:
        return self._loop.iter_items(method(self._delegate, *args, **kwargs), batch_size)

    return call_method


class SyncUpdateHandle[T](SyncWrapper):
    def __init__(self, loop: LoopRunner, delegate: UpdateHandle[T]) -> None:
        super().__init__(loop, delegate)
        self.id = delegate.id
        self.workflow_id = delegate.workflow_id

    def result(self, *, timeout: Duration | None = None) -> T:
        result: T = self._run_async(UpdateHandle.result, timeout=timeout)
        return result


class SyncHandle[R, U = Any](SyncWrapper):
    def __init__(self, loop: LoopRunner, delegate: Handle[R]) -> None:
        super().__init__(loop, delegate)
        self.id = delegate.id
        self.run_id = delegate.run_id

    def __repr__(self) -> str:
        return f"<SyncHandle {self.id!r}>"

    def result(self, *, timeout: Duration | None = None) -> R:
        result: R = self._run_async(Handle.result, timeout=timeout)
        return result

    @overload
    def signal[*Ts](
        self, signal: definitions.SignalMethod[*Ts], /, *args: *Ts, id: str | None = None
    ) -> None: ...
    @overload
    def signal(self, signal: str, /, *args: Any, id: str | None = None) -> None: ...
    def signal(self, signal: Any, /, *args: Any, id: str | None = None) -> None:  # type: ignore[misc]
        self._run_async(Handle.signal, signal, *args, id=id)

    @overload
    def query[*Ts, T](self, query: definitions.QueryMethod[*Ts, T], /, *args: *Ts) -> T: ...
    @overload
    def query(self, query: str, /, *args: Any) -> Any: ...
    def query(self, query: Any, /, *args: Any) -> Any:  # type: ignore[misc]
        return self._run_async(Handle.query, query, *args)

    @overload
    def update[*Ts, T](
        self, update: definitions.UpdateMethod[*Ts, T], /, *args: *Ts, id: str | None = None
    ) -> T: ...
    @overload
    def update(self, update: str, /, *args: Any, id: str | None = None) -> Any: ...
    def update(self, update: Any, /, *args: Any, id: str | None = None) -> Any:  # type: ignore[misc]
        return self._run_async(Handle.update, update, *args, id=id)

    @overload
    def start_update[*Ts, T](
        self, update: definitions.UpdateMethod[*Ts, T], /, *args: *Ts, id: str | None = None
    ) -> SyncUpdateHandle[T]: ...
    @overload
    def start_update(
        self, update: str, /, *args: Any, id: str | None = None
    ) -> SyncUpdateHandle[Any]: ...
    def start_update(  # type: ignore[misc]
        self, update: Any, /, *args: Any, id: str | None = None
    ) -> SyncUpdateHandle[Any]:
        return SyncUpdateHandle(
            self._loop, self._run_async(Handle.start_update, update, *args, id=id)
        )

    def get_start_update_result(self, *, timeout: Duration | None = None) -> U:
        result: U = self._run_async(Handle.get_start_update_result, timeout=timeout)
        return result

    def retry(self, *, force: bool = False) -> SyncHandle[R]:
        return SyncHandle(self._loop, self._run_async(Handle.retry, force=force))

    def fork(self, event_id: int, *, id: str | None = None, force: bool = False) -> SyncHandle[R]:
        return SyncHandle(self._loop, self._run_async(Handle.fork, event_id, id=id, force=force))

    @overload
    def read_stream(self, name: str, *, after: str | None = None) -> Generator[StreamItem[Any]]: ...
    @overload
    def read_stream[T](
        self, name: str, *, after: str | None = None, item_type: type[T]
    ) -> Generator[StreamItem[T]]: ...
    def read_stream(
        self, name: str, *, after: str | None = None, item_type: Any = Any
    ) -> Generator[StreamItem[Any]]:
        with closing(self._iter_stream_pages(name, after)) as pages:
            for page in pages:
                yield from decode_page(page, name, item_type)

    _iter_stream_pages = wrap_iterator(Handle[Any]._iter_stream_pages)
    check_retry = wrap_coroutine(Handle[Any].check_retry)
    stack = wrap_coroutine(Handle[Any].stack)
    cancel = wrap_coroutine(Handle[Any].cancel)
    terminate = wrap_coroutine(Handle[Any].terminate)
    pause = wrap_coroutine(Handle[Any].pause)
    resume = wrap_coroutine(Handle[Any].resume)
    retry_now = wrap_coroutine(Handle[Any].retry_now)
    delete = wrap_coroutine(Handle[Any].delete)
    describe = wrap_coroutine(Handle[Any].describe)
    graph = wrap_coroutine(Handle[Any].graph)
    history = wrap_coroutine(Handle[Any].history)
    history_pages = wrap_iterator(Handle[Any].history_pages)
    watch = wrap_iterator(Handle[Any].watch)


class SyncSchedules(SyncWrapper):
    """Wraps methods dynamically, so that `Schedules` is imported only on first use."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method = getattr(type(self._delegate), name)
        wrap = wrap_iterator if inspect.isasyncgenfunction(method) else wrap_coroutine
        return partial(wrap(method), self)


class SyncClient(SyncWrapper):
    """Created by `perdure.connect_sync`. It is thread-safe."""

    def __init__(self, connection: AbstractAsyncContextManager[Client]) -> None:
        loop = BackgroundLoop()
        super().__init__(loop, loop.enter_context(connection))

    @classmethod
    def _wrap(cls, client: Client, loop: LoopRunner) -> Self:
        """Returns a blocking view of an open client. Closing the view has no effect."""
        view = cls.__new__(cls)
        SyncWrapper.__init__(view, loop, client)
        return view

    def close(self) -> None:
        """Also happens once the client, its handles and its iterators are garbage collected."""
        self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @overload
    def start[*Ts, R, U = Any](
        self, workflow: WorkflowClass[*Ts, R], /, *args: *Ts, **options: Unpack[StartOptions[U]]
    ) -> SyncHandle[R, U]: ...
    @overload
    def start[*Ts, R, U = Any](
        self, workflow: WorkflowFunction[*Ts, R], /, *args: *Ts, **options: Unpack[StartOptions[U]]
    ) -> SyncHandle[R, U]: ...
    @overload
    def start[R, U = Any](
        self, workflow: Startable[R], /, **options: Unpack[StartOptions[U]]
    ) -> SyncHandle[R, U]: ...
    @overload
    def start[U = Any](
        self, workflow: str, /, *args: Any, **options: Unpack[StartOptions[U]]
    ) -> SyncHandle[Any, U]: ...
    def start(  # type: ignore[misc]
        self, workflow: Any, /, *args: Any, **options: Unpack[StartOptions]
    ) -> SyncHandle[Any]:
        return SyncHandle(self._loop, self._run_async(Client.start, workflow, *args, **options))

    @overload
    def run[*Ts, R](
        self, workflow: WorkflowClass[*Ts, R], /, *args: *Ts, **options: Unpack[StartOptions]
    ) -> R: ...
    @overload
    def run[*Ts, R](
        self, workflow: WorkflowFunction[*Ts, R], /, *args: *Ts, **options: Unpack[StartOptions]
    ) -> R: ...
    @overload
    def run[R](self, workflow: Startable[R], /, **options: Unpack[StartOptions]) -> R: ...
    @overload
    def run(self, workflow: str, /, *args: Any, **options: Unpack[StartOptions]) -> Any: ...
    def run(self, workflow: Any, /, *args: Any, **options: Unpack[StartOptions]) -> Any:  # type: ignore[misc]
        return self._run_async(Client.run, workflow, *args, **options)

    @overload
    def handle[*Ts, R](
        self, id: str, *, workflow: WorkflowClass[*Ts, R], run_id: str | None = None
    ) -> SyncHandle[R]: ...
    @overload
    def handle[*Ts, R](
        self, id: str, *, workflow: WorkflowFunction[*Ts, R], run_id: str | None = None
    ) -> SyncHandle[R]: ...
    @overload
    def handle(
        self, id: str, *, workflow: str | None = None, run_id: str | None = None
    ) -> SyncHandle[Any]: ...
    def handle(
        self, id: str, *, workflow: Any = None, run_id: str | None = None
    ) -> SyncHandle[Any]:
        return SyncHandle(self._loop, self._delegate.handle(id, workflow=workflow, run_id=run_id))

    @property
    def schedules(self) -> SyncSchedules:
        return SyncSchedules(self._loop, self._delegate.schedules)

    list = wrap_iterator(Client.list, INITIAL_SCAN_ENTRIES)
    list_page = wrap_coroutine(Client.list_page)
    count = wrap_coroutine(Client.count)
    repair = wrap_coroutine(Client.repair)
    watch = wrap_iterator(Client.watch)
    workers = wrap_coroutine(Client.workers)
    queues = wrap_coroutine(Client.queues)
    list_builds = wrap_coroutine(Client.list_builds)
    workflow_types = wrap_coroutine(Client.workflow_types)
    complete_activity = wrap_coroutine(Client.complete_activity)
    fail_activity = wrap_coroutine(Client.fail_activity)
    heartbeat_activity = wrap_coroutine(Client.heartbeat_activity)
