"""Builds updates and message ids, and waits for an update's result."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from hashlib import sha256
from typing import Any

import msgspec

from perdure.shared import errors
from perdure.shared.context_propagation import capture_context
from perdure.shared.definitions import Duration, Handler, to_ms
from perdure.shared.payloads.codec import to_plain
from perdure.shared.payloads.failures import decode_failure
from perdure.shared.protocol.limits import MAX_ID_LENGTH, check_name
from perdure.shared.protocol.requests import RETAINED_UPDATE_PREFIX, AwaitUpdate, Reply, Update
from perdure.shared.protocol.value_types import MessageId, Payload, Status
from perdure.starter.rpc.outcomes import raise_if_rejected
from perdure.starter.rpc.session import Session


def build_message_id(id: str | None, handler: Handler, payload: Payload) -> MessageId | None:
    """The digest ignores type tags and key order, so a message by name matches a typed one."""
    if id is None:
        return None
    text = msgspec.json.encode([handler.kind, handler.name, to_plain(payload)], order="sorted")
    return MessageId(check_name("message id", id, MAX_ID_LENGTH), sha256(text).hexdigest()[:32])


def check_duplicate(workflow_id: str, message_id: MessageId | None, reply: Reply) -> None:
    if message_id is not None and reply.original_digest not in (None, message_id.digest):
        raise errors.MessageIdConflict(
            f"message id {message_id.id!r} of workflow {workflow_id!r} was already used "
            "with another handler or other arguments"
        )


def build_update(
    session: Session,
    workflow_id: str,
    handler: Handler,
    args: tuple[Any, ...],
    id: str | None,
    wait: bool,
) -> Update:
    payload = session.encode_arguments(handler.name, handler.signature, args)
    prefix = "" if wait and id is None else RETAINED_UPDATE_PREFIX
    update = Update(prefix + session.generate_id(), workflow_id, handler.name, payload, wait=wait)
    update.context, update.message_id = capture_context(), build_message_id(id, handler, payload)
    return update


async def wait_for_result[T](
    wait: Callable[[], Awaitable[T]], timeout: Duration | None, label: str
) -> T:
    if timeout is None:
        return await wait()
    timeout_s = to_ms("timeout", timeout) / 1000
    try:
        async with asyncio.timeout(timeout_s):
            return await wait()
    except TimeoutError:
        raise TimeoutError(f"{label} gave no result in {timeout_s:g} s") from None


class UpdateHandle[T]:
    """An update that is stored. Any number of tasks may wait for its result."""

    def __init__(self, session: Session, handler: Handler, update: Update, reply: Reply) -> None:
        self.workflow_id = update.workflow_id
        self.id = update.message_id.id if update.message_id else None
        self._session = session
        self._handler = handler
        self._update_id = update.request_id
        self._message_id = update.message_id
        self._label = f"update {handler.name}"
        self._apply_reply(reply)

    def __repr__(self) -> str:
        return f"<UpdateHandle {self._handler.name} of {self.workflow_id!r}>"

    async def result(self, *, timeout: Duration | None = None) -> T:
        """Returns the handler's result or raises its exception. `timeout` does not affect it."""
        while (outcome := self._outcome) is None:
            request = AwaitUpdate(self._session.generate_id(), self.workflow_id, self._update_id)
            send = partial(self._session.send_request, request)
            self._apply_reply(await wait_for_result(send, timeout, self._label))
        if outcome.status is Status.COMPLETED:
            result: T = self._handler.signature.decode_recorded_result(outcome.result)
            return result
        assert outcome.failure is not None
        error = decode_failure(outcome.failure)
        if not isinstance(error, Exception):  # a CancelledError would cancel the caller's task
            raise errors.WorkflowCancelled(f"{self._label} was cancelled") from error
        raise error

    def _apply_reply(self, reply: Reply) -> None:
        check_duplicate(self.workflow_id, self._message_id, reply)
        raise_if_rejected(
            self.workflow_id, reply, errors.UpdateRejected, f"{self._label} was rejected"
        )
        self._update_id = reply.original_request_id or self._update_id
        self._outcome = reply.outcome
