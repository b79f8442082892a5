"""The routes with a streamed response: a workflow's stream, and the export of a history."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Any
from urllib.parse import unquote

import msgspec
from fastapi import APIRouter, Header, Path, Query, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from perdure.console import parameters, responses
from perdure.console.parameters import HandleDep
from perdure.shared.errors import OutcomeUnknown
from perdure.shared.json_output import iter_json_array
from perdure.shared.payloads.codec import to_plain
from perdure.starter.streams.reader import EncodedPage
from perdure.starter.visibility.export import event_to_json

router = APIRouter(prefix="/api/runs", tags=["runs"])

KEEPALIVE_COMMENT = b":\n\n"
END_EVENT = b"event: end\ndata: null\n\n"


class EventStreamResponse(StreamingResponse):
    """Ends without an `end` event when the server stops, so that the client reconnects."""

    media_type = "text/event-stream"

    def __init__(self, first_page: EncodedPage, pages: AsyncGenerator[EncodedPage]) -> None:
        self._pages = pages
        self._events = _iter_events(first_page, pages)
        super().__init__(self._events, headers={"X-Accel-Buffering": "no"})  # for nginx

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._pages), aclosing(self._events):
            try:
                request = Request(scope, receive)
                await parameters.wait_while_connected(request, self.stream_response(send))
            except OutcomeUnknown:  # the client has disconnected, or the server is stopping
                await send({"type": "http.response.body"})


@router.get(
    "/{workflow_id}/export",
    name="export",
    response_class=Response,
    responses={
        200: responses.describe_response("Every event", list[dict[str, Any]]),
        "default": responses.describe_response("An error", responses.ErrorResponse),
    },
)
async def export_history(handle: HandleDep) -> Response:
    """The whole history, byte for byte as `perdure history --json` prints it."""
    chunks = iter_json_array([*map(event_to_json, page)] async for page in handle.history_pages())
    first_chunk = await anext(chunks)  # An error up to here still gets its own status.

    async def iter_chunks() -> AsyncGenerator[str]:
        yield first_chunk
        async for chunk in chunks:
            yield chunk

    return StreamingResponse(iter_chunks(), media_type="application/json")


@router.get(
    "/{workflow_id}/streams/{stream_name}",
    name="read_stream",
    response_class=Response,
    responses={
        200: {"description": "Server-sent events", "content": {"text/event-stream": {}}},
        204: {"description": "The workflow has closed, and no item follows the cursor"},
        "default": responses.describe_response("An error", responses.ErrorResponse),
    },
)
async def read_stream(
    request: Request,
    handle: HandleDep,
    stream_name: Annotated[str, Path(description="Percent-encoded")],
    name: Annotated[str | None, Query(description="Overrides the path's name")] = None,
    after: Annotated[str, Query(description="A cursor")] = "",
    last_event_id: Annotated[str, Header(description="A cursor. It overrides `after`")] = "",
) -> Response:
    """A `message` event per item, with its cursor as the id; also `reset`, `end` and `failure`."""
    name = unquote(stream_name, errors="strict") if name is None else name
    pages = handle._iter_stream_pages(name, last_event_id or after or None)
    first_page = await parameters.wait_while_connected(request, anext(pages, None))
    if first_page is None:
        return Response(status_code=204)  # which stops an EventSource from reconnecting
    return EventStreamResponse(first_page, pages)


async def _iter_events(
    first_page: EncodedPage, pages: AsyncGenerator[EncodedPage]
) -> AsyncGenerator[bytes]:
    yield _format_page(first_page)
    try:
        async for page in pages:
            yield _format_page(page)
    except tuple(responses.ERROR_STATUSES) as error:
        body = responses.ErrorResponse(type(error).__name__, str(error))
        yield b"event: failure\ndata: %b\n\n" % msgspec.json.encode(body)
    else:
        yield END_EVENT


def _format_page(page: EncodedPage) -> bytes:
    events = []
    for item in page:
        field = b"event: reset\n" if item.is_reset else b""
        data = msgspec.json.encode(item.value if item.is_reset else to_plain(item.value))
        events.append(b"%bid: %b\ndata: %b\n\n" % (field, item.cursor.encode(), data))
    return b"".join(events) or KEEPALIVE_COMMENT
