"""The routes that summarize a history, where they need more than the stored events."""

from perdure.console.child_spans import update_child_spans
from perdure.console.history_summary import Span
from tests.integration.console import app
from tests.integration.console.conftest import serve_console
from tests.integration.console.test_api import get_json


class ReversingCodec:
    def encode(self, data):
        return data[::-1]

    decode = encode


async def test_search_decodes_payloads_and_blobs_and_sees_later_events(engine, tmp_path):
    settings = {"codec": f"{__name__}:ReversingCodec", "blob_url": str(tmp_path / "blobs")}
    async with (
        engine(app, payload_limit=1_024, **settings) as client,
        serve_console(client) as http,
    ):
        handle = await client.start(app.Cart, id="cart")
        for match_count, item in enumerate(["needle", "x" * 2_000 + "NEEDLE"], 1):
            await handle.update("add", item)
            page = await get_json(http, "runs/cart/outline", search="needle")
            assert page["total"] == match_count
        assert page["rows"][-1]["preview"] == f'…{"x" * 20}NEEDLE"]'


async def test_a_child_that_continued_as_new_has_the_status_of_its_last_run(client):
    handle = await client.start(app.continue_then_run_child, True, id="chain")
    await handle.result()
    await client.run(app.run_echo, 1, id="unrelated")
    spans = [
        Span(5, "child", "", 1, started_ms=2, workflow_id="chain", run_id=handle.run_id),
        Span(6, "child", "", 1, workflow_id="unrelated"),  # its start will be rejected
        Span(7, "child", "", 1, started_ms=2, workflow_id="deleted", run_id="1"),
    ]
    await update_child_spans(client.session.run_repository, spans)
    assert [(span.state, span.status) for span in spans] == [
        ("completed", "completed"),
        ("open", None),
        ("open", None),
    ]
    assert spans[0].run_id == (await client.handle("chain").describe()).run_id != handle.run_id
