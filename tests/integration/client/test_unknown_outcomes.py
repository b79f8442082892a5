"""An error after a call's first effect is `OutcomeUnknown`, and one before it is not."""

import asyncio
import socket
from unittest.mock import AsyncMock

import pytest

from perdure import OutcomeUnknown, PayloadError, Unavailable, WorkflowFailed
from perdure.shared.protocol.requests import Fork, Reply, Terminate
from perdure.starter.background_loop import LoopRunner
from perdure.starter.retention import migration
from perdure.starter.rpc.bridge import Bridge
from perdure.swf.app import _convert_to_fault
from tests.integration.client import app
from tests.integration.repair import app as repair_app


def fail_nth_request(monkeypatch, client, request_type, number):
    send_request, requests = client.rpc_client.send_request, []

    async def send_or_fail(request):
        requests.extend([request] * isinstance(request, request_type))
        if len(requests) >= number:
            raise Unavailable("no coordinator")
        return await send_request(request)

    monkeypatch.setattr(client.rpc_client, "send_request", send_or_fail)


@pytest.mark.parametrize(("number", "error_type"), [(1, Unavailable), (2, OutcomeUnknown)])
async def test_a_retry_that_has_retried_a_child(perdure_env, monkeypatch, number, error_type):
    monkeypatch.setattr(repair_app, "failing_steps", {"c2"})
    async with perdure_env(repair_app) as env:
        handle = await env.client.start(repair_app.parent_of_two)
        with pytest.raises(WorkflowFailed):
            await handle.result()
        fail_nth_request(monkeypatch, env.client, Fork, number)
        with pytest.raises(Unavailable, match="no coordinator") as raised:
            await handle.retry()
        assert raised.type is error_type


async def test_a_bulk_repair_that_has_changed_a_run(perdure_env, monkeypatch):
    async with perdure_env(app) as env:
        await asyncio.gather(*(env.client.start(app.Cart) for _ in range(2)))
        fail_nth_request(monkeypatch, env.client, Terminate, 2)
        with pytest.raises(OutcomeUnknown, match="may have been repaired, and then: no coord"):
            await env.client.repair("terminate")


async def test_a_reply_that_cannot_be_decoded(perdure_env, monkeypatch, tmp_path):
    async with perdure_env(app, blob_url=str(tmp_path)) as env:
        processor = env.client.session.payload_processor
        decode_payloads = processor.decode_payloads

        async def fail_on_reply(value, *args):
            if type(value) is Reply:
                raise PayloadError("no key")
            return await decode_payloads(value, *args)

        cart = await env.client.start(app.Cart)
        monkeypatch.setattr(processor, "decode_payloads", fail_on_reply)
        with pytest.raises(OutcomeUnknown, match="the request took effect, and then: no key"):
            await cart.signal(app.Cart.close)
        with pytest.raises(PayloadError):
            await cart.stack()


async def test_a_migration_whose_history_is_never_packed(monkeypatch):
    session = AsyncMock(generate_id=str)
    session.send_request.return_value = Reply("request")
    monkeypatch.setattr(migration, "_needs_packing", AsyncMock(return_value=True))
    monkeypatch.setattr(migration, "PACK_POLL_INTERVAL_S", 0)
    with pytest.raises(OutcomeUnknown, match="repeat `perdure migrate`"):
        await migration._pack_history(session, AsyncMock())


async def test_a_blocking_call_that_the_closing_client_cancels():
    async def cancel_call():
        asyncio.current_task().cancel()
        await asyncio.Future()

    with pytest.raises(OutcomeUnknown, match="closed during the call"):
        await asyncio.to_thread(LoopRunner(asyncio.get_running_loop()).run, cancel_call())


async def test_a_call_from_a_subprocess_whose_worker_stops():
    worker_end, subprocess_end = socket.socketpair()
    bridge = await asyncio.to_thread(Bridge, subprocess_end, asyncio.get_running_loop())
    call = asyncio.create_task(bridge.call_method("rpc", "send_request", None))
    with worker_end:
        await asyncio.to_thread(worker_end.recv, 1024)
    with pytest.raises(OutcomeUnknown, match="the worker stopped"):
        await call
    bridge._writer.close()


@pytest.mark.parametrize(("error_type", "status"), [(Unavailable, 503), (OutcomeUnknown, 500)])
def test_only_a_call_without_effect_is_unavailable_for_an_swf_client(error_type, status):
    assert _convert_to_fault(error_type("no reply")).status == status
