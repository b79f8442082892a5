"""Request models and dependencies that several routes share."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from datetime import datetime
from typing import Annotated, Any
from urllib.parse import unquote

from fastapi import Depends, Path, Query, Request
from pydantic import BaseModel, Field

from perdure.shared.errors import OutcomeUnknown, Unavailable
from perdure.shared.payloads.codec import encode, to_plain
from perdure.starter import Client, Handle
from perdure.starter.client import Filters

SESSION_CHECK_INTERVAL_S = 2


class RequestModel(BaseModel, extra="forbid"):
    pass


class RunFilters(RequestModel):
    status: list[str] = []
    type: str | None = None
    tag: list[str] = []
    since: datetime | None = None
    until: datetime | None = None
    where: str | None = Field(None, description="An expression over attributes")
    id_prefix: str | None = None
    id_contains: str | None = None
    retrying: bool = Field(False, description="Only runs with an activity past its first attempt")

    def to_client_filters(self) -> Filters:
        return Filters(
            status=self.status,
            type=self.type,
            tags=self.tag,
            since=self.since,
            until=self.until,
            where=self.where,
            id_prefix=self.id_prefix,
            id_contains=self.id_contains,
            retrying=self.retrying,
        )


async def get_client(request: Request) -> Client:
    client: Client = request.app.state.client
    return client


async def _get_handle(
    request: Request,
    workflow_id: Annotated[str, Path(description="Percent-encoded")],
    run_id: Annotated[str | None, Query(description="An earlier run than the latest")] = None,
    id: Annotated[str | None, Query(description="Overrides the path's id, such as `..`")] = None,
) -> Handle[Any]:
    workflow_id = unquote(workflow_id, errors="strict") if id is None else id
    return (await get_client(request)).handle(workflow_id, run_id=run_id)


ClientDep = Annotated[Client, Depends(get_client)]
HandleDep = Annotated[Handle[Any], Depends(_get_handle)]


class OpenWaits:
    """The calls that requests are waiting for. They all end when the server stops."""

    def __init__(self) -> None:
        self.timeouts: set[asyncio.Timeout] = set()
        self.is_stopping = False

    def end_all(self) -> None:
        self.is_stopping = True
        for timeout in self.timeouts:
            _expire_timeout(timeout)


def _expire_timeout(timeout: asyncio.Timeout) -> None:
    if not timeout.expired():
        timeout.reschedule(0)


async def wait_while_connected[T](request: Request, call: Awaitable[T]) -> T:
    """Awaits `call`, which may never finish, until its request, session or server ends."""
    waits: OpenWaits = request.app.state.open_waits
    timeout = asyncio.timeout(0 if waits.is_stopping else None)

    async def expire_on_disconnect() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        _expire_timeout(timeout)

    async def expire_on_logout() -> None:
        while True:
            await asyncio.sleep(SESSION_CHECK_INTERVAL_S)
            with suppress(Unavailable):
                if not await request.app.state.authenticator.is_logged_in(request.auth):
                    return _expire_timeout(timeout)

    tasks = [asyncio.create_task(expire_on_disconnect())]
    if request.auth.session_id is not None:
        tasks.append(asyncio.create_task(expire_on_logout()))
    waits.timeouts.add(timeout)
    try:
        async with timeout:
            return await call
    except TimeoutError:
        if not timeout.expired():
            raise
        cause = "the server is stopping" if waits.is_stopping else "the session has ended"
        raise OutcomeUnknown(f"{cause}, so the request no longer waits for the result") from None
    finally:
        waits.timeouts.remove(timeout)
        for task in tasks:
            task.cancel()


async def wait_for_payload(request: Request, call: Awaitable[Any]) -> Any:
    """Returns `call`'s result as a history shows it. Plain JSON encoding would lose a NaN."""
    return to_plain(encode(await wait_while_connected(request, call)))
