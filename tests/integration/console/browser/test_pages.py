import asyncio
import json
import re
from contextlib import suppress

import pytest
from playwright.async_api import expect

from perdure import WorkflowFailed
from tests.integration.console import app
from tests.integration.console.browser.conftest import BROWSER_MARKS, click_button
from tests.integration.console.conftest import TOKEN
from tests.integration.streams import app as streams_app
from tests.support.polling import wait_until

pytestmark = BROWSER_MARKS

MARKUP = "<img src=x onerror=alert(1)>"


async def fail_payment(client, workflow_id):
    app.declined_cards.add("0002")
    with suppress(WorkflowFailed):
        await client.run(app.pay, "0002", id=workflow_id)
    app.declined_cards.clear()


async def test_logging_out_and_in(page):
    assert TOKEN not in page.url
    await click_button(page, "Log out")
    await page.reload()
    await page.get_by_label("Token").fill("wrong")
    await page.keyboard.press("Enter")
    await expect(page.get_by_text("the token does not match")).to_be_visible()
    await page.get_by_label("Token").fill(TOKEN)
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("heading", name="Runs")).to_be_visible()


async def test_starting_and_controlling_a_run(page):
    dialog = page.get_by_role("dialog")
    await click_button(page, "Start a workflow")
    await dialog.get_by_label("Workflow").select_option("Cart")
    await dialog.get_by_label("Id", exact=True).fill("carts/a+b&c")
    await click_button(dialog, "Start")
    await expect(page.get_by_role("heading", name="carts/a+b&c")).to_be_visible()
    await expect(page.locator(".stack-frame")).to_contain_text(
        re.compile(r"wait_until.*app\.py:\d+")
    )

    await click_button(page, "Update")
    await click_button(dialog, "Send")
    await expect(dialog.get_by_role("alert")).to_contain_text("item must not be empty")
    await dialog.get_by_label("Arguments").fill('["pen"]')
    await click_button(dialog, "Send")
    await expect(dialog.get_by_role("status")).to_have_text("1")
    await page.keyboard.press("Escape")

    await click_button(page, "Pause")
    await click_button(page, "Resume")
    await click_button(page, "Signal")
    await click_button(dialog, "Send")
    await expect(page.locator(".cards pre")).to_have_text('["pen"]')


async def test_markup_is_not_interpreted_and_big_integers_are_not_rounded(client, page):
    app.declined_cards.add(MARKUP)
    await client.start(app.pay, MARKUP, id=MARKUP, tags=[MARKUP])
    await page.locator("td a:not(.tag)", has_text=MARKUP).click()
    await expect(page.locator(".error-card")).to_contain_text(f"card {MARKUP} was declined")
    await page.get_by_role("option", name="charge").click()
    await expect(page.get_by_label("Details")).to_contain_text(MARKUP)
    await expect(page.locator("main img")).to_have_count(0)

    await page.goto("#/runs")
    await click_button(page, "Start a workflow")
    await page.get_by_role("dialog").get_by_label("Workflow").select_option("run_echo")
    await page.get_by_label("Arguments").fill(f"[{2**63 + 1}]")
    await click_button(page, "Start")
    await expect(page.locator(".cards pre").first).to_contain_text(str(2**63 + 1))


async def test_a_retrying_run_is_found_and_retried_immediately(client, page):
    await client.start(app.Cart, id="healthy")
    await client.start(app.transfer, id="transfer")
    await page.get_by_role("link", name="retrying").click()
    await expect(page.locator("tbody tr")).to_have_text([re.compile("the bank is down")])
    await page.get_by_role("link", name="transfer").first.click()
    await click_button(page, "Retry now")
    await page.get_by_role("option", name="completed call_bank").click()
    await page.get_by_label("Details").get_by_text("Traceback").first.click()
    await expect(page.get_by_label("Details").get_by_text("raise ConnectionError")).to_be_visible()


async def test_a_live_list_keeps_the_focus_on_its_run(client, page):
    await client.start(app.Cart, id="older")
    await page.get_by_role("link", name="older", exact=True).focus()
    await client.start(app.Cart, id="newer")
    await expect(page.locator("tbody tr")).to_have_count(2)
    await expect(page.locator(":focus")).to_have_text("older")


async def test_links_lead_to_children_parents_and_earlier_runs(client, page):
    await client.run(app.continue_then_run_child, True, id="parent")
    await page.goto("#/runs/parent")
    await page.get_by_role("option", name="the-child").click()
    await page.get_by_label("Details").get_by_role("link", name="the-child").click()
    await page.get_by_role("link", name="parent").click()
    await page.get_by_role("link", name="earlier run").click()
    await expect(page.locator(".heading .badge")).to_have_text("continued")


async def test_retry_and_fork(client, page):
    await fail_payment(client, "pay")
    await page.goto("#/runs/pay")
    await click_button(page, "Retry")
    await click_button(page.get_by_role("dialog"), "Retry")
    await expect(page.locator(".heading .badge")).to_have_text("completed")
    await page.get_by_role("option", name="charge").click()
    await click_button(page, "Fork from here")
    await page.get_by_label("New id").fill("forked")
    await click_button(page, "Fork")
    await expect(page.get_by_role("heading", name="forked")).to_be_visible()
    assert await client.handle("forked").result() == "paid"
    await expect(page.locator(".properties").first).to_contain_text("Forked frompay")


async def test_bulk_repair_has_a_dry_run_first(client, page):
    for workflow_id in "one", "two":
        await fail_payment(client, workflow_id)
    await page.goto("#/runs?status=failed")
    await click_button(page, "Repair these…")
    await click_button(page, "Dry run")
    await expect(page.get_by_text("Would apply to 2 of 2 runs")).to_be_visible()
    assert (await client.handle("one").describe()).status == "failed"
    await click_button(page, "Apply to 2 runs")
    await expect(page.get_by_text("Applied to 2 of 2 runs")).to_be_visible()
    assert [await client.handle(workflow_id).result() for workflow_id in ("one", "two")] == [
        "paid",
        "paid",
    ]


async def test_a_long_history_is_virtualized_and_keyboard_navigable(client, page):
    await client.run(app.fan_out, 1_000, id="fan-out")
    await page.goto("#/runs/fan-out")
    await page.get_by_role("tab", name="timeline").press("ArrowRight")
    await expect(page.get_by_role("option").first).to_contain_text("WorkflowExecutionStarted")
    await page.get_by_role("listbox").press("End")
    await expect(page.get_by_label("Details")).to_contain_text("WorkflowExecutionCompleted")
    await expect(page.get_by_role("option").last).to_be_in_viewport()
    assert await page.get_by_role("option").count() < 40
    await page.keyboard.press("/")
    await page.keyboard.type("[777]")
    await expect(page.get_by_role("option")).to_have_count(1)
    async with page.expect_download() as download:
        await click_button(page, "Download")
    downloaded_text = await asyncio.to_thread((await (await download.value).path()).read_text)
    assert (
        len(json.loads(downloaded_text)) == (await client.handle("fan-out").describe()).event_count
    )


async def test_a_graph_is_colored_by_state(client, page):
    await client.start(app.build_failing_graph(), id="graph")
    await page.goto("#/runs/graph")
    await expect(page.locator(".node small")).to_contain_text(["completed", "failed", "skipped"])
    colors = await page.locator(".node small").evaluate_all(
        "nodes => nodes.map(node => getComputedStyle(node).color)"
    )
    assert len(set(colors)) == 3
    await page.get_by_role("button", name="failing").click()
    await expect(page.get_by_label("Details")).to_contain_text("task input is invalid")


async def test_workers_queues_and_schedules_fit_a_narrow_viewport(client, page):
    await page.set_viewport_size({"width": 360, "height": 720})
    await client.start(app.Cart, id="x" * 300, queue="unserved")
    await page.goto("#/schedules")
    await click_button(page, "New schedule")
    await page.get_by_label("Name").fill("a/b")
    await page.get_by_label("Or every").fill("3600")
    await click_button(page, "Create")
    await click_button(page, "Pause")
    await wait_until(lambda: client.schedules.describe("a/b"), predicate=lambda info: info.paused)
    for route, expected_text in [
        ("workers", "decider"),
        ("builds", "needed"),
        ("queues", "unserved"),
        ("schedules", "paused"),
        ("runs", "xxx"),
        (f"runs/{'x' * 300}", "no decider serves Cart"),
    ]:
        await page.goto(f"#/{route}")
        await expect(page.locator("main")).to_contain_text(expected_text)
        assert await page.evaluate("document.documentElement.scrollWidth") == 360


@pytest.mark.parametrize("app_module", [streams_app], ids=["streams"])
async def test_stream_card_follows_items_and_applies_a_reset(client, page, tmp_path):
    scripts = [["Once ", "wait:1", "upon", "wait:2", "raise"], ["There ", MARKUP]]
    await client.start(streams_app.run_scripts, str(tmp_path), [scripts], id="story")
    await page.get_by_role("link", name="story").click()
    items = page.get_by_label("Stream items")
    for file_name, text in ("0", "Once "), ("1", "Once upon"), ("2", f"There {MARKUP}"):
        (tmp_path / file_name).touch()
        await expect(items).to_have_text(text)
    await expect(page.get_by_text("2 items")).to_be_visible()
