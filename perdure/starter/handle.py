"""A reference to one workflow, by id."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from contextlib import aclosing
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, cast, overload

from perdure.shared import definitions, errors
from perdure.shared.context_propagation import capture_context
from perdure.shared.definitions import Duration, QueryMethod, SignalMethod, UpdateMethod
from perdure.shared.interception import Call, RequestInfo
from perdure.shared.payloads.codec import to_plain
from perdure.shared.payloads.signature import Signature
from perdure.shared.protocol import requests
from perdure.shared.protocol.events import AnyEvent
from perdure.shared.protocol.limits import check_workflow_id
from perdure.shared.protocol.requests import ErrorCode
from perdure.shared.protocol.state import Run
from perdure.shared.protocol.value_types import OPEN_STATUSES, Outcome, Payload
from perdure.starter.records import Description, WatchEvent
from perdure.starter.repair.planning import plan_fork, plan_retry, reject_if_schedule
from perdure.starter.retention.deletion import delete_workflow
from perdure.starter.rpc.outcomes import (
    build_rejection_error,
    raise_if_rejected,
    report_partial_effect,
    unwrap_outcome,
)
from perdure.starter.rpc.session import Session
from perdure.starter.streams.reader import EncodedPage, StreamItem, StreamReader, decode_page
from perdure.starter.updates import (
    UpdateHandle,
    build_message_id,
    build_update,
    check_duplicate,
    wait_for_result,
)
from perdure.starter.visibility.describe import describe_run
from perdure.starter.visibility.watch import watch_workflow

if TYPE_CHECKING:
    from perdure.starter.visibility.graph_state import GraphRun

STACK_QUERY = "__stack__"
MAX_REASON_LENGTH = 10_000


def intercept_method[F: Callable[..., Coroutine[Any, Any, Any]]](method: F) -> F:
    @wraps(method)
    async def call_method(handle: Handle[Any], /, *args: Any, **kwargs: Any) -> Any:
        return await handle._intercept(method.__name__, "", partial(method, handle), args, kwargs)

    return cast("F", call_method)


class Handle[R, U = Any]:
    """Follows continue-as-new, unless `client.handle` pinned it to a `run_id`.

    `R` is the type of the result, and `U` that of the update which was sent with the start.
    """

    def __init__(
        self,
        session: Session,
        workflow_id: str,
        signature: Signature,
        run_id: str | None = None,
        *,
        pinned: bool = False,
        chain_id: str | None = None,
    ) -> None:
        self.id = check_workflow_id(workflow_id)
        self.run_id = run_id  # the run that was started or pinned, if any
        self._session = session
        self._generate_id = session.generate_id
        self._signature = signature
        self._pinned_run_id = run_id if pinned else None
        self._chain_id = chain_id  # extends a `ControlRequest`'s pin to the run's continuations
        self._is_from_start = run_id is not None and not pinned
        self._start_update: UpdateHandle[U] | None = None

    def __repr__(self) -> str:
        return f"<Handle {self.id!r}>"

    async def result(self, *, timeout: Duration | None = None) -> R:
        """Raises if the run fails, is cancelled or is stuck. `timeout` does not affect the run."""
        outcome = await wait_for_result(self._wait_for_outcome, timeout, repr(self.id))
        result: R = self._signature.decode_recorded_result(unwrap_outcome(self.id, outcome))
        return result

    @overload
    async def signal[*Ts](
        self, signal: SignalMethod[*Ts], /, *args: *Ts, id: str | None = None
    ) -> None: ...
    @overload
    async def signal(self, signal: str, /, *args: Any, id: str | None = None) -> None: ...
    async def signal(self, signal: Any, /, *args: Any, id: str | None = None) -> None:  # type: ignore[misc]
        """Returns once the signal is stored. Signals with the same `id` take effect once."""
        handler = definitions.resolve_handler(signal, "signal")
        send, options = partial(self._send_signal, handler), {} if id is None else {"id": id}
        await self._intercept("signal", handler.name, send, args, options)

    @overload
    async def query[*Ts, T](self, query: QueryMethod[*Ts, T], /, *args: *Ts) -> T: ...
    @overload
    async def query(self, query: str, /, *args: Any) -> Any: ...
    async def query(self, query: Any, /, *args: Any) -> Any:  # type: ignore[misc]
        handler = definitions.resolve_handler(query, "query")
        send = partial(self._run_query, handler)
        return await self._intercept("query", handler.name, send, args, {})

    @overload
    async def update[*Ts, T](
        self, update: UpdateMethod[*Ts, T], /, *args: *Ts, id: str | None = None
    ) -> T: ...
    @overload
    async def update(self, update: str, /, *args: Any, id: str | None = None) -> Any: ...
    async def update(self, update: Any, /, *args: Any, id: str | None = None) -> Any:  # type: ignore[misc]
        """Returns the handler's result or raises its exception, or else `UpdateRejected`."""
        handler = definitions.resolve_handler(update, "update")
        send, options = partial(self._run_update, handler), {} if id is None else {"id": id}
        return await self._intercept("update", handler.name, send, args, options)

    @overload
    async def start_update[*Ts, T](
        self, update: UpdateMethod[*Ts, T], /, *args: *Ts, id: str | None = None
    ) -> UpdateHandle[T]: ...
    @overload
    async def start_update(
        self, update: str, /, *args: Any, id: str | None = None
    ) -> UpdateHandle[Any]: ...
    async def start_update(  # type: ignore[misc]
        self, update: Any, /, *args: Any, id: str | None = None
    ) -> UpdateHandle[Any]:
        """Returns once the update is accepted and stored, or raises `UpdateRejected`."""
        handler = definitions.resolve_handler(update, "update")
        send, options = partial(self._send_update, handler, False), {} if id is None else {"id": id}
        return await self._intercept("start_update", handler.name, send, args, options)

    async def get_start_update_result(self, *, timeout: Duration | None = None) -> U:
        """Waits for the update that `client.start(..., update=)` sent, as `update` does."""
        if self._start_update is None:
            raise TypeError(f"{self!r} is not from a start with the update option")
        return await self._start_update.result(timeout=timeout)

    async def stack(self) -> list[dict[str, Any]]:
        """Returns each asyncio task of the workflow, with what it awaits and its source lines."""
        tasks: list[dict[str, Any]] = to_plain(await self._send_query(STACK_QUERY, "[]") or "[]")
        return tasks

    @intercept_method
    async def cancel(self) -> bool:
        """Requests cancellation. The workflow may clean up first; `result` waits for that."""
        return await self._send_control(requests.Cancel(self._generate_id(), self.id))

    @intercept_method
    async def terminate(self, reason: str | None = None) -> None:
        """Closes the run immediately, without running any workflow code."""
        if reason is not None:
            reason = reason[:MAX_REASON_LENGTH].encode(errors="replace").decode()
        await self._send_control(requests.Terminate(self._generate_id(), self.id, reason))

    @intercept_method
    async def pause(self) -> bool:
        reject_if_schedule(self.id, "paused")
        return await self._send_control(requests.Pause(self._generate_id(), self.id))

    @intercept_method
    async def resume(self) -> bool:
        return await self._send_control(requests.Resume(self._generate_id(), self.id))

    @intercept_method
    async def retry_now(self, activity_id: str | None = None) -> bool:
        """Ends the retry delay of activities and of a failed decision task."""
        return await self._send_control(
            requests.RetryNow(self._generate_id(), self.id, activity_id)
        )

    @intercept_method
    async def retry(self, *, force: bool = False) -> Handle[R]:
        """Starts a new run under the same id, which resumes from the failed step."""
        return await self._send_forks(await plan_retry(self._session, await self._get_run(), force))

    async def check_retry(self, *, force: bool = False) -> None:
        """Raises what `retry` would raise, and changes nothing."""
        await plan_retry(self._session, await self._get_run(), force)

    @intercept_method
    async def fork(self, event_id: int, *, id: str | None = None, force: bool = False) -> Handle[R]:
        """Starts another workflow from a copy of this history up to `event_id`."""
        run = await self._get_run()
        return await self._send_forks([await plan_fork(self._session, run, event_id, id, force)])

    @intercept_method
    async def delete(self) -> None:
        """Permanently deletes a closed run and the runs that it continued from."""
        await delete_workflow(self._session, await self._get_run())

    async def describe(self) -> Description:
        return await describe_run(self._session, self.id, self._pinned_run_id)

    async def graph(self) -> GraphRun:
        """Returns the state, worker and result of each task, if the workflow is a graph."""
        from perdure.starter.visibility.graph_state import GraphReader  # lazy, for start-up time

        return await GraphReader(self).read()

    async def history(self, after: int = 0, limit: int | None = None) -> list[AnyEvent]:
        """Returns up to `limit` events whose ids are greater than `after`."""
        return [event async for page in self.history_pages(after, limit) for event in page]

    async def history_pages(
        self, after: int = 0, limit: int | None = None
    ) -> AsyncGenerator[list[AnyEvent]]:
        """Yields the same events as `history`, in pages of a few megabytes."""
        if after < 0 or (limit is not None and limit < 0):
            raise ValueError(f"after and limit must not be negative, got {after=}, {limit=}")
        run, last_id = await self._get_run(), None if limit is None else after + limit
        async for page in self._session.iter_decoded_pages(run, after + 1, last_id):
            yield page

    def watch(self, after: int | str = 0) -> AsyncGenerator[WatchEvent]:
        """Yields past and future events, across continue-as-new, until the workflow closes.

        `after` is the `cursor` of the last event received, or an event id in the run `run_id`.
        """
        return watch_workflow(self._session, self.id, self.run_id, after, not self._is_from_start)

    @overload
    def read_stream(
        self, name: str, *, after: str | None = None
    ) -> AsyncGenerator[StreamItem[Any]]: ...
    @overload
    def read_stream[T](
        self, name: str, *, after: str | None = None, item_type: type[T]
    ) -> AsyncGenerator[StreamItem[T]]: ...
    async def read_stream(
        self, name: str, *, after: str | None = None, item_type: Any = Any
    ) -> AsyncGenerator[StreamItem[Any]]:
        """Yields the stream's past and future items, until the workflow closes.

        `after` is the `cursor` of the last item received. Values are decoded as `item_type`.
        """
        async with aclosing(self._iter_stream_pages(name, after)) as pages:
            async for page in pages:
                for item in decode_page(page, name, item_type):
                    yield item

    async def _open_stream(self, name: str, after: str | None) -> StreamReader:
        reader = StreamReader(self._session, self.id, name, after)
        await reader.resolve_start(self.run_id, self._pinned_run_id is not None)
        return reader

    async def _iter_stream_pages(self, name: str, after: str | None) -> AsyncGenerator[EncodedPage]:
        async with aclosing((await self._open_stream(name, after)).iter_pages()) as pages:
            async for page in pages:
                yield page

    def _intercept[T](
        self,
        kind: str,
        name: str,
        send: Callable[..., Awaitable[T]],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Awaitable[T]:
        if not self._session.interceptors:
            return send(*args, **kwargs)
        call = Call(kind, name, args, kwargs, RequestInfo(self.id, self._pinned_run_id))
        return self._session.intercept_call(call, send)

    async def _send_signal(
        self, handler: definitions.Handler, *args: Any, id: str | None = None
    ) -> None:
        name, run_id = handler.name, self._pinned_run_id
        payload = self._session.encode_arguments(name, handler.signature, args)
        request = requests.Signal(self._generate_id(), self.id, name, payload, run_id)
        request.signature_digest = handler.signature.digest if handler.function else ""
        request.context = capture_context()
        request.message_id = build_message_id(id, handler, payload)
        reply = await self._session.send_or_raise(request, handler)
        check_duplicate(self.id, request.message_id, reply)

    async def _run_query(self, handler: definitions.Handler, *args: Any) -> Any:
        payload = self._session.encode_arguments(handler.name, handler.signature, args)
        result = await self._send_query(handler.name, payload, handler)
        return handler.signature.decode_recorded_result(result)

    async def _run_update(
        self, handler: definitions.Handler, *args: Any, id: str | None = None
    ) -> Any:
        return await (await self._send_update(handler, True, *args, id=id)).result()

    async def _send_update(
        self, handler: definitions.Handler, wait: bool, *args: Any, id: str | None = None
    ) -> UpdateHandle[Any]:
        request = build_update(self._session, self.id, handler, args, id, wait)
        request.run_id = self._pinned_run_id
        reply = await self._session.send_request(request, targets=[handler])
        return UpdateHandle(self._session, handler, request, reply)

    async def _send_control(self, request: requests.ControlRequest) -> bool:
        """Returns whether the request changed the run."""
        request.run_id, request.chain_id = self._pinned_run_id, self._chain_id
        return not (await self._session.send_or_raise(request)).is_no_op

    async def _send_forks(self, forks: list[requests.Fork]) -> Handle[R]:
        with report_partial_effect("a child was retried", lambda: request is not forks[0]):
            for request in forks:
                reply = await self._session.send_or_raise(request)
        return Handle(self._session, request.workflow_id, self._signature, reply.run_id)

    async def _get_run(self) -> Run:
        return await self._session.run_repository.get_run(self.id, self._pinned_run_id)

    async def _send_query(
        self, name: str, payload: Payload, *handlers: definitions.Handler
    ) -> Payload | None:
        request = requests.Query(self._generate_id(), self.id, name, payload)
        request.run_id, request.context = self._pinned_run_id, capture_context()
        reply = await self._session.send_request(request, targets=handlers)
        raise_if_rejected(self.id, reply, errors.QueryFailed, f"query {name} failed")
        assert reply.outcome is not None
        return reply.outcome.result

    async def _wait_for_outcome(self) -> Outcome:
        """Reads a closed run's outcome from the store, which needs no coordinator."""
        session, runs, run_id = self._session, self._session.run_repository, self.run_id
        if not self._is_from_start and not session.has_pending_request(self.id):
            run = await runs.follow_continuations(await self._get_run())
            if run.status not in OPEN_STATUSES:
                return await session.read_outcome(run)
            run_id = run.run_id
        while True:
            request = requests.AwaitResult(self._generate_id(), self.id, run_id)
            reply = await session.send_request(request)
            if reply.outcome is not None and reply.error_code is None:
                return reply.outcome
            if reply.error_code is not ErrorCode.NOT_FOUND:
                raise build_rejection_error(self.id, reply)
            # Retention removed the run from the store, but a run that continues it may remain.
            run = await runs.find_run(self.id, run_id) or await self._get_run()
            run = await runs.follow_continuations(run)
            if run.status not in OPEN_STATUSES:
                return await session.read_outcome(run)
            if run.run_id == run_id:
                raise errors.WorkflowNotFound(f"there is no workflow {self.id!r}")
            run_id = run.run_id
