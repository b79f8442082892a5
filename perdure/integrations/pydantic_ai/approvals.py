"""The updates by which a client approves an agent's tool calls, or answers a resume token."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from pydantic_ai import external_events
from pydantic_ai.exceptions import UserError
from pydantic_ai.tools import DeferredToolRequests, DeferredToolResults, ToolDenied

from perdure import workflow
from perdure.decider.replay.execution import get_current_execution
from perdure.shared.definitions.options import Duration, to_ms


@dataclass(frozen=True)
class ToolCall:
    """A call that waits for approval."""

    id: str
    name: str
    args: dict[str, Any]


@dataclass(eq=False)
class _Wait:
    key: str  # a tool call's id, or a resume token
    call: ToolCall | None = None
    is_resolved: bool = False
    value: Any = None


class ToolApprovals:
    """A base class for a workflow whose agents have tools that require approval."""

    approval_timeout: Duration | None = None  # A call that is undecided after this is denied.
    _agent_waits: tuple[_Wait, ...] = ()  # immutable, so that a subclass need not call `__init__`

    @workflow.query
    def list_pending_tool_calls(self) -> list[ToolCall]:
        return [wait.call for wait in self._agent_waits if wait.call and not wait.is_resolved]

    @workflow.update
    def approve_tool_call(self, call_id: str) -> None:
        self._resolve_wait(self._get_wait(call_id, is_call=True), True)

    @workflow.update
    def deny_tool_call(self, call_id: str, reason: str = "The tool call was denied.") -> None:
        """The model receives `reason` as the call's result."""
        self._resolve_wait(self._get_wait(call_id, is_call=True), ToolDenied(reason))

    @workflow.update
    def resolve_external_event(self, token: str, payload: Any) -> None:
        self._resolve_wait(self._get_wait(token, is_call=False), payload)

    @approve_tool_call.validator
    def _check_approval(self, call_id: str) -> None:
        self._get_wait(call_id, is_call=True)

    @deny_tool_call.validator
    def _check_denial(self, call_id: str, reason: str = "") -> None:
        self._get_wait(call_id, is_call=True)

    @resolve_external_event.validator
    def _check_token(self, token: str, payload: Any) -> None:
        self._get_wait(token, is_call=False)

    def _get_wait(self, key: str, *, is_call: bool) -> _Wait:
        for wait in self._agent_waits:
            if wait.key == key and bool(wait.call) == is_call and not wait.is_resolved:
                return wait
        raise ValueError(f"{'tool call' if is_call else 'token'} {key!r} is not pending")

    @staticmethod
    def _resolve_wait(wait: _Wait, value: Any) -> None:
        wait.is_resolved, wait.value = True, value


def find_approvals() -> ToolApprovals | None:
    instance = get_current_execution().main.instance
    return instance if isinstance(instance, ToolApprovals) else None


async def _wait_for_all(waits: list[_Wait], timeout: Duration | None) -> None:
    timeout_s = None if timeout is None else to_ms("approval_timeout", timeout) / 1000
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await workflow.wait_until(lambda: all(wait.is_resolved for wait in waits))


@contextmanager
def _accept_updates(approvals: ToolApprovals, waits: list[_Wait]) -> Iterator[None]:
    approvals._agent_waits += tuple(waits)
    try:
        yield
    finally:
        approvals._agent_waits = tuple(w for w in approvals._agent_waits if w not in waits)


async def wait_for_approvals(
    approvals: ToolApprovals, requests: DeferredToolRequests
) -> DeferredToolResults:
    waits = [
        _Wait(part.tool_call_id, ToolCall(part.tool_call_id, part.tool_name, part.args_as_dict()))
        for part in requests.approvals
    ]
    with _accept_updates(approvals, waits):
        await _wait_for_all(waits, approvals.approval_timeout)
    expired = ToolDenied("The tool call was not approved in time.")
    return DeferredToolResults(approvals={wait.key: wait.value or expired for wait in waits})


class UpdateWaiter(external_events.ExternalEventWaiter):
    """Implements the library's `wait_for_external_event`. A token is "WORKFLOW_ID:KEY"."""

    async def wait(
        self, name: str, *, ask: Callable[[str], Awaitable[Any]], timeout: timedelta | None
    ) -> Any:
        if (approvals := find_approvals()) is None:
            raise UserError(f"to wait for {name!r}, the workflow must subclass ToolApprovals")
        if not isinstance(ask, external_events._OperationAsk):
            raise UserError(
                f"the handler of {name!r} runs as an activity, so it must belong to a capability "
                "with an id, as in HandleDeferredToolCalls(handler, id='approvals')"
            )
        wait = _Wait(f"{workflow.info().workflow_id}:{workflow.uuid().hex}")
        with _accept_updates(approvals, [wait]):
            if (answer := await ask.dispatch(wait.key)) is not None:
                return answer
            if not wait.is_resolved:
                await external_events._before_park(wait.key)
                await _wait_for_all([wait], timeout)
        if not wait.is_resolved:
            raise external_events.ExternalEventError(f"No resolution arrived within {timeout}.")
        return wait.value
