"""The same operations through each interface: the async and sync clients, the CLI and HTTP."""

import asyncio
import json
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import perdure
from benchmarks.apps.features import STEP_COUNT, Counter, chain
from benchmarks.harness.cluster import Engine
from benchmarks.harness.load import CALLER_COUNT
from perdure.shared.runtime import find_running_loop
from tests.support.managed_process import LOOPBACK, accepts_connections, find_free_port

PAGE_SIZE = 100


@dataclass(frozen=True)
class Interface:
    """In each operation, a `str` argument is a workflow id and an `int` is the input value."""

    caller_count: int  # The concurrency under load.
    run_chain: Callable[[int], Awaitable[Any]]
    send_signal: Callable[[str], Awaitable[Any]]
    send_query: Callable[[str, int], Awaitable[Any]]
    send_update: Callable[[str, int], Awaitable[Any]]
    get_history: Callable[[str], Awaitable[Any]]
    list_runs: Callable[[], Awaitable[Any]]
    is_blocking: bool = False


@asynccontextmanager
async def open_async_client(engine: Engine) -> AsyncIterator[Interface]:
    client = engine.client

    async def list_runs() -> list[object]:
        return [run async for run in client.list(limit=PAGE_SIZE)]

    yield Interface(
        CALLER_COUNT,
        run_chain=lambda value: client.run(chain, value, STEP_COUNT),
        send_signal=lambda id_: client.handle(id_).signal(Counter.increment),
        send_query=lambda id_, value: client.handle(id_).query(Counter.get_sum, value),
        send_update=lambda id_, value: client.handle(id_).update(Counter.add_one, value),
        get_history=lambda id_: client.handle(id_).history(),
        list_runs=list_runs,
    )


@asynccontextmanager
async def open_sync_client(engine: Engine) -> AsyncIterator[Interface]:
    def to_async(function: Callable[..., Any]) -> Callable[..., Awaitable[Any]]:
        async def call_function(*args: Any) -> Any:
            if find_running_loop() is None:  # in the thread of a `BlockingCall`
                return function(*args)
            return await asyncio.to_thread(function, *args)  # an embedded engine needs this loop

        return call_function

    client = await to_async(lambda: perdure.connect_sync(**engine.settings))()
    try:
        yield Interface(
            CALLER_COUNT,
            run_chain=to_async(lambda value: client.run(chain, value, STEP_COUNT)),
            send_signal=to_async(lambda id_: client.handle(id_).signal(Counter.increment)),
            send_query=to_async(
                lambda id_, value: client.handle(id_).query(Counter.get_sum, value)
            ),
            send_update=to_async(
                lambda id_, value: client.handle(id_).update(Counter.add_one, value)
            ),
            get_history=to_async(lambda id_: client.handle(id_).history()),
            list_runs=to_async(lambda: list(client.list(limit=PAGE_SIZE))),
            is_blocking=True,
        )
    finally:
        await to_async(client.close)()


async def run_python(engine: Engine, *arguments: object) -> str:
    """Runs the interpreter with the engine's environment variables, and returns its stdout."""
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        sys.executable, *map(str, arguments), env=engine.processes.env, stdout=pipe, stderr=pipe
    )
    stdout, stderr = await process.communicate()
    if process.returncode:
        raise ChildProcessError(stderr.decode())
    return stdout.decode()


@asynccontextmanager
async def open_cli(engine: Engine) -> AsyncIterator[Interface]:
    async def run_command(*arguments: object) -> Any:
        return json.loads(await run_python(engine, "-m", "perdure", *arguments))

    yield Interface(
        1,
        run_chain=lambda value: run_command("start", "chain", value, STEP_COUNT, "--wait"),
        send_signal=lambda id_: run_python(engine, "-m", "perdure", "signal", id_, "increment"),
        send_query=lambda id_, value: run_command("query", id_, "get_sum", value),
        send_update=lambda id_, value: run_command("update", id_, "add_one", value),
        get_history=lambda id_: run_command("history", id_, "--json"),
        list_runs=lambda: run_command("list", "--json", "--limit", PAGE_SIZE),
    )


@asynccontextmanager
async def open_http_client(engine: Engine) -> AsyncIterator[Interface]:
    import aiohttp

    port = find_free_port()
    with engine.processes.start("serve", "--port", port) as server:
        await asyncio.to_thread(server.wait_until, lambda: accepts_connections(port), "the API")
        async with aiohttp.ClientSession(
            f"http://{LOOPBACK}:{port}/api/",
            connector=aiohttp.TCPConnector(limit=0),
            raise_for_status=True,
        ) as session:

            async def send_request(path: str, response_key: str | None, **body: object) -> Any:
                request = session.post(path, json=body) if body else session.get(path)
                async with request as response:
                    return (await response.json())[response_key] if response_key else None

            yield Interface(
                CALLER_COUNT,
                run_chain=lambda value: send_request(
                    "runs", "result", workflow="chain", args=[value, STEP_COUNT], wait=True
                ),
                send_signal=lambda id_: send_request(f"runs/{id_}/signal", None, name="increment"),
                send_query=lambda id_, value: send_request(
                    f"runs/{id_}/query", "result", name="get_sum", args=[value]
                ),
                send_update=lambda id_, value: send_request(
                    f"runs/{id_}/update", "result", name="add_one", args=[value]
                ),
                get_history=lambda id_: send_request(f"runs/{id_}/history", "events"),
                list_runs=lambda: send_request(f"runs?limit={PAGE_SIZE}", "runs"),
            )


INTERFACES = {
    "async": open_async_client,
    "sync": open_sync_client,
    "cli": open_cli,
    "http": open_http_client,
}
