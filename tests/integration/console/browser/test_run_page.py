"""What a run's page shows, and how it recovers from a network fault."""

import asyncio
import json
import re
import subprocess
import sys

import pytest
from playwright.async_api import expect

from perdure import Graph
from tests.integration.console import app
from tests.integration.console.browser.conftest import BROWSER_MARKS, click_button

pytestmark = BROWSER_MARKS


def locate_card(page, title):
    return page.locator(".card", has=page.get_by_role("heading", name=title, exact=True))


def parse_tokens(text):
    """Keeps each float's text and each object's key order."""
    return json.loads(text, parse_float=lambda text: ("float", text), object_pairs_hook=list)


@pytest.mark.parametrize("phase", ["return", "continue"])
async def test_children_have_their_id_own_status_and_duration(client, page, phase):
    await client.start(app.abandon_children, phase, id="parent")
    await page.goto("#/runs/parent")
    children = locate_card(page, "Children").get_by_role("listitem")
    for pattern in r"runningchild-CartCart\d", r"stuckchild-divide_by_zero.*\d":
        await expect(children.filter(has_text=re.compile(pattern))).to_be_visible()
    cart_link = await children.get_by_role("link", name="child-Cart").element_handle()
    await client.handle("child-Cart").signal("close")
    if phase == "return":
        await expect(page.get_by_role("option", name="completed child-Cart")).to_be_visible()
        await page.get_by_label("Only failed").check()
        await expect(page.get_by_role("option")).to_have_text([re.compile("child-divide_by_zero")])
        await expect(children).to_contain_text(["stuck", "completed"])
        await children.filter(has_text="completed").get_by_role("link").click()
        await expect(page.get_by_role("heading", name="child-Cart")).to_be_visible()
    else:
        await expect(children).to_have_count(1)
    assert await cart_link.text_content() == "child-Cart"  # not reused for the other child


async def test_details_and_download_keep_numbers_and_key_order(engine, client, page):
    value = {"b": 1.0, "10": [0.12345678901234568, -0.0], "2": 2**63 + 1, "#2": '{"1":1}'}
    value |= {"exponents": [1e22, 1e-7], "text": "é😀\u202e"}
    await client.run(app.run_echo, value, id="numbers")
    await page.goto("#/runs/numbers?view=history")
    await page.get_by_role("option", name="ActivityTaskCompleted").click()
    shown_text = await page.get_by_label("Details").locator("pre").first.text_content()
    assert parse_tokens(shown_text) == parse_tokens(json.dumps(value))
    async with page.expect_download() as download:
        await click_button(page, "Download")
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in engine.settings.items()]
    command = [sys.executable, "-m", "perdure", "history", "numbers", "--json", *flags]
    printed_bytes = await asyncio.to_thread(subprocess.check_output, command)
    assert (await (await download.value).path()).read_bytes() == printed_bytes


async def test_the_history_is_searched_past_the_preview(client, page):
    await client.run(app.run_echo, {"padding": "x" * 500, "note": 'a "Late" word'}, id="long")
    await page.goto("#/runs/long?view=history")
    await page.get_by_label("Find text").fill('"late" word ')
    await expect(page.get_by_role("option")).to_have_text([re.compile("….*Late")] * 4)


async def test_a_failed_task_is_found_in_a_large_graph(client, page):
    graph = Graph()
    for index in range(1_003):
        graph.add(f"row-{index}", app.check_row)
    await client.run(graph, id="graph")
    await page.goto("#/runs/graph?view=timeline")
    await page.get_by_label("Only failed").check()
    await expect(page.get_by_role("option")).to_have_text([re.compile("row-1001")])
    await expect(page.locator(".span-track")).to_have_attribute("data-state", "failed")

    await locate_card(page, "Failed tasks").get_by_role("link", name="row-1001").click()
    await expect(page.get_by_label("Details")).to_contain_text("malformed")
    await page.locator(".toolbar").get_by_text("1 failed").click()
    await expect(page.locator(".node")).to_have_text([re.compile("row-1001")])

    await page.goto("#/runs/graph?task=row-1002")
    await expect(page.locator(".node[aria-pressed=true]")).to_be_in_viewport()
    await page.get_by_label("Find by id").fill("ROW-100")
    await expect(page.locator(".node")).to_have_count(4)


async def test_an_earlier_run_links_to_the_latest(client, page):
    handle = await client.start(app.run_echo, "first", id="reused")
    await handle.result()
    await client.run(app.run_echo, "second", id="reused", if_exists="rerun")
    await page.goto(f"#/runs/reused?run={handle.run_id}")
    await page.get_by_role("link", name="Open the latest run").click()
    await expect(locate_card(page, "Result")).to_contain_text("second")
    await expect(page.locator(".notice")).to_have_count(0)


async def test_polling_resumes_after_a_request_that_is_never_answered(client, page):
    await client.start(app.Cart, id="cart")
    await page.goto("#/runs/cart")
    await expect(page.locator(".heading .badge")).to_have_text("running")
    is_stalled = asyncio.Event()
    await page.evaluate("window.maxShortenedMs = 60_000")
    await page.route(re.compile(r"/api/runs/-\?"), lambda route: is_stalled.set(), times=1)
    await is_stalled.wait()
    await page.evaluate("delete window.maxShortenedMs")
    await client.handle("cart").signal("close")
    await expect(page.locator(".heading .badge")).to_have_text("completed")
    await expect(page.locator("#refresh-error")).to_be_empty()


async def test_the_parts_of_a_closed_run_load_once_the_network_is_back(client, page):
    await client.run(app.run_echo, "hello", id="closed")
    await page.route("**/api/runs/-/*", lambda route: route.abort())
    await page.goto("#/runs/closed?view=history")
    await expect(page.locator("#refresh-error")).to_contain_text("Cannot refresh")
    await page.unroute_all()
    await expect(page.get_by_role("option").first).to_contain_text("WorkflowExecutionStarted")
    await expect(page.locator(".input-card")).to_contain_text("hello")
    await expect(page.locator("#refresh-error")).to_be_empty()


async def test_at_phone_width_a_selected_event_scrolls_its_details_into_view(client, page):
    await page.set_viewport_size({"width": 360, "height": 640})
    await client.run(app.run_echo, "x" * 300, id="phone")
    await page.goto("#/runs/phone?view=history")
    await page.get_by_role("option", name="ActivityTaskScheduled echo").click()
    await expect(page.get_by_label("Details").get_by_role("heading").first).to_be_in_viewport()
    assert await page.evaluate("document.documentElement.scrollWidth") == 360


async def test_a_schedule_without_a_decider_is_marked_among_the_others(client, page):
    await client.schedules.create("a", app.run_echo, 1, every=3_600, queue="unserved")
    await client.schedules.create("b", app.run_echo, 1, every=3_600)
    await page.goto("#/schedules")
    await expect(page.locator("tbody tr")).to_have_text(
        [re.compile("blocked.*no decider serves queue unserved"), re.compile("active")]
    )
