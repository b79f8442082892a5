"""A loopback server that speaks the streaming protocols of OpenAI's and Anthropic's APIs."""

import asyncio
import json
import time
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from aiohttp import web

API_KEY = "sk-dummy-0123456789abcdef"


@dataclass
class Reply:
    tokens: tuple[str, ...] = ()
    tool: str | None = None
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)
    disconnects: asyncio.Event | None = None  # After the tokens, it awaits this and disconnects.


@dataclass
class ReceivedRequest:
    time_s: float
    headers: dict[str, str]
    body: dict


def iter_openai_events(reply):
    deltas = [{"role": "assistant", "content": token} for token in reply.tokens]
    if reply.tool:
        function = {"name": reply.tool, "arguments": "{}"}
        deltas += [{"tool_calls": [{"index": 0, "id": "call_1", "function": function}]}]
    chunk = {"id": "chat", "object": "chat.completion.chunk", "created": 1, "model": "gpt-4o"}
    for delta in deltas:
        yield chunk | {"choices": [{"index": 0, "delta": delta}]}
    if not reply.disconnects:
        yield chunk | {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}


def iter_anthropic_events(reply):
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": "message", "role": "assistant", "content": [], "model": "claude-sonnet-5-5"}
    yield {"type": "message_start", "message": message | {"type": "message", "usage": usage}}
    block = {"type": "text", "text": ""}
    if reply.tool:
        block = {"type": "tool_use", "id": "call_1", "name": reply.tool, "input": {}}
    yield {"type": "content_block_start", "index": 0, "content_block": block}
    for token in reply.tokens:
        delta = {"type": "text_delta", "text": token}
        yield {"type": "content_block_delta", "index": 0, "delta": delta}
    if not reply.disconnects:
        yield {"type": "content_block_stop", "index": 0}
        yield {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage}
        yield {"type": "message_stop"}


class ProviderServer:
    def __init__(self):
        self.url, self.replies, self.requests = "", [], []

    async def handle_request(self, request):
        headers = {name.lower(): value for name, value in request.headers.items()}
        self.requests.append(ReceivedRequest(time.monotonic(), headers, await request.json()))
        reply = self.replies.pop(0)
        if reply.status != 200:
            error = {"type": "error", "message": f"rejected the request with key {API_KEY}"}
            return web.json_response({"error": error}, status=reply.status, headers=reply.headers)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        is_openai = request.path.endswith("/chat/completions")
        for event in (iter_openai_events if is_openai else iter_anthropic_events)(reply):
            name = "" if is_openai else f"event: {event['type']}\n"
            await response.write(f"{name}data: {json.dumps(event)}\n\n".encode())
        if reply.disconnects:
            await reply.disconnects.wait()
            request.transport.abort()
        return response


@asynccontextmanager
async def start_provider_server():
    server, application = ProviderServer(), web.Application()
    application.router.add_post("/{path:.*}", server.handle_request)
    runner = web.AppRunner(application, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        server.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        yield server
    finally:
        await runner.cleanup()
