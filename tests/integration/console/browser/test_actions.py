"""Roles, messages, bulk repair and schedules, at the width of a phone."""

import pytest_asyncio
from playwright.async_api import expect

from tests.integration.console import app
from tests.integration.console.browser.conftest import BROWSER_MARKS, click_button
from tests.integration.console.test_roles import OPERATOR, build_auth_header
from tests.support.polling import wait_until

pytestmark = BROWSER_MARKS
PHONE_WIDTH = 360


@pytest_asyncio.fixture(loop_scope="session")
async def page(page):
    await page.set_viewport_size({"width": PHONE_WIDTH, "height": 720})
    return page


async def check_width(page):
    script = """[...document.querySelectorAll("html, dialog")]
        .every((element) => element.scrollWidth <= element.clientWidth)"""
    assert await page.evaluate(script)


async def drop_next_reply(page, url_pattern):
    async def send_and_abort(route):
        await route.fetch()
        await route.abort()

    await page.route(url_pattern, send_and_abort, times=1)


async def list_ids(client, **filters):
    return [run.id async for run in client.list(**filters)]


async def test_a_viewer_sees_who_acted_and_no_action_downloads_and_logs_out(client, page):
    await page.request.post("api/runs", data={"workflow": "Cart", "id": "cart"}, headers=OPERATOR)
    await page.request.post("api/runs/cart/pause", headers=OPERATOR)
    await client.schedules.create("nightly", app.run_echo, 1, cron="0 3 * * *")
    await page.goto("#token=sam-secret")
    await expect(page.locator("#actor")).to_have_text("sam (viewer)")
    for route, text, expected_buttons in [
        ("runs", "cart", []),
        ("schedules", "nightly", []),
        ("runs/cart?view=history", "ada paused it", ["Query"]),
    ]:
        await page.goto(f"#/{route}")
        await expect(page.locator("main")).to_contain_text(text)
        buttons = page.locator("main .buttons").get_by_role("button")
        await expect(buttons).to_have_text(expected_buttons)
    async with page.expect_download() as download:
        await click_button(page, "Download")
    assert (await download.value).suggested_filename == "cart.json"
    session = await page.evaluate("localStorage['perdure.session']")
    await click_button(page, "Log out")
    await expect(page.get_by_role("heading", name="Log in")).to_be_visible()
    assert (await page.request.get("api/runs", headers=build_auth_header(session))).status == 401


async def test_no_action_is_offered_until_a_repeated_request_returns_the_role(page):
    await page.route("**/api/about", lambda route: route.abort())
    async with page.expect_event("requestfailed", lambda request: request.url.endswith("/about")):
        await page.reload()
    await expect(page.get_by_text("No runs yet")).to_be_visible()
    start_button = page.get_by_role("button", name="Start a workflow")
    await expect(start_button).to_be_hidden()
    await page.unroute_all()
    await expect(start_button).to_be_visible()
    await expect(page.locator("#actor")).to_have_text("operator")


async def test_a_message_is_applied_once_after_a_double_click_or_a_lost_reply(client, page):
    handle = await client.start(app.Cart, id="cart")
    dialog = page.get_by_role("dialog")

    async def open_update_dialog(item):
        await click_button(page, "Update")
        await dialog.get_by_label("Arguments").fill(f'["{item}"]')

    await page.goto("#/runs/cart")
    await open_update_dialog("pen")
    await dialog.get_by_role("button", name="Send").dblclick()
    await expect(dialog.locator("pre")).to_have_text("1")
    async with page.expect_response("**/update?*"):
        await click_button(dialog, "Send")
    await expect(dialog.locator("pre")).to_have_text("1")
    await click_button(dialog, "Close")

    await drop_next_reply(page, "**/update?*")
    await open_update_dialog("pen")
    await click_button(dialog, "Send")
    await expect(dialog.get_by_role("alert")).to_contain_text("Failed to fetch")
    await page.reload()
    await open_update_dialog("pen")
    await click_button(dialog, "Send")
    await expect(dialog.locator("pre")).to_have_text("2")
    await expect(dialog).to_contain_text("This repeated an earlier attempt")
    await click_button(dialog, "Close")

    await click_button(page, "Pause")
    await drop_next_reply(page, "**/signal?*")
    await click_button(page, "Signal")
    await click_button(dialog, "Send")
    await expect(dialog.get_by_role("alert")).to_contain_text("Failed to fetch")
    await click_button(dialog, "Send")
    await click_button(page, "Resume")
    assert await handle.result() == ["pen", "pen"]
    assert [event.type for event in await handle.history()].count("WorkflowExecutionSignaled") == 1
    await expect(page.locator(".card", has_text="Actions")).to_contain_text(
        "operator sent the signal close"
    )
    await check_width(page)


async def test_a_start_or_a_fork_is_applied_once_after_a_lost_reply(client, page):
    dialog = page.get_by_role("dialog")

    async def submit_twice(url_pattern, label):
        await drop_next_reply(page, url_pattern)
        await click_button(dialog, label)
        await expect(dialog.get_by_role("alert")).to_contain_text("Failed to fetch")
        await click_button(dialog, label)
        await expect(dialog).to_have_count(0)

    await click_button(page, "Start a workflow")
    await dialog.get_by_label("Workflow").select_option("pay")
    await submit_twice("**/api/runs", "Start")
    await page.get_by_role("option", name="charge").click()
    await click_button(page, "Fork from here")
    await submit_twice("**/fork?*", "Fork")
    await expect(page.locator(".cards")).to_contain_text("operator forked it")
    assert len(await list_ids(client)) == 2


async def test_an_update_to_a_paused_run_says_that_it_is_waiting(client, page):
    handle = await client.start(app.Cart, id="cart")
    await handle.pause()
    dialog = page.get_by_role("dialog")
    await page.goto("#/runs/cart")
    for _ in range(2):
        await click_button(page, "Update")
        await dialog.get_by_label("Arguments").fill('["pen"]')
        await click_button(dialog, "Send")
        await expect(dialog.get_by_role("status")).to_contain_text(
            "paused, so the update is waiting"
        )
        await check_width(page)
        await click_button(dialog, "Close")
    await click_button(page, "Resume")
    await wait_until(lambda: handle.query("size"))
    await handle.signal("close")
    assert await handle.result() == ["pen"]


async def test_a_bulk_termination_needs_a_confirmation_and_changes_only_the_runs_shown(
    client, page
):
    await client.start(app.Cart, id="x" * 200)
    await page.goto("#/runs?status=running")
    await click_button(page, "Repair these…")
    await page.get_by_role("dialog").get_by_label("Action").select_option("terminate")
    for _ in range(2):
        async with page.expect_request("**/repairs") as request:
            await page.get_by_role("checkbox", name="Force").press("Enter")
        assert (await request.value).post_data_json["dry_run"]
        await expect(page.get_by_text("Would apply to 1 of 1 run")).to_be_visible()
    await check_width(page)
    await client.start(app.Cart, id="later")
    confirmation = page.get_by_role("dialog", name="Terminate 1 run?")
    await page.get_by_role("button", name="Apply to 1 run").press("Enter")
    await expect(confirmation).to_be_visible()
    await page.keyboard.press("Enter")
    await expect(confirmation).to_have_count(0)
    await click_button(page, "Apply to 1 run")
    await click_button(confirmation, "Terminate 1 run")
    await confirmation.get_by_role("checkbox").check()
    assert await list_ids(client, status="terminated") == []
    await click_button(confirmation, "Terminate 1 run")
    await expect(page.get_by_text("Applied to 1 of 1 run")).to_be_visible()
    assert await list_ids(client, status="running") == ["later"]


async def test_a_bulk_repair_from_retrying_reaches_only_that_list(client, page):
    await client.start(app.Cart, id="healthy")
    await client.start(app.transfer, id="transfer")
    await page.goto("#/runs?status=retrying")
    await expect(page.locator("tbody tr")).to_have_count(1)
    await click_button(page, "Repair these…")
    await expect(page.get_by_role("dialog")).to_contain_text("matches the filter: retrying.")
    await page.get_by_role("dialog").get_by_label("Action").select_option("pause")
    await click_button(page, "Dry run")
    await click_button(page, "Apply to 1 run")
    await expect(page.get_by_text("Applied to 1 of 1 run")).to_be_visible()
    assert await list_ids(client, status="paused") == ["transfer"]


async def test_a_schedule_is_created_edited_and_backfilled(client, page):
    dialog = page.get_by_role("dialog")
    await page.goto("#/schedules")
    await click_button(page, "New schedule")
    await dialog.get_by_label("Name").fill("a/b")
    await dialog.get_by_label("Workflow").select_option("format_amount")
    await dialog.get_by_label("Arguments").fill("[12345678901234567890.10]")
    await dialog.get_by_label("Or every").fill("9000000")
    await check_width(page)
    await click_button(dialog, "Create")

    await click_button(page, "Edit")
    await client.schedules.update("a/b", overlap="queue")
    await dialog.get_by_label("Cron").fill("0 3 1 1 *")
    await dialog.get_by_label("Time zone").fill("Asia/Tokyo")
    await click_button(dialog, "Save")
    await expect(dialog.get_by_role("alert")).to_contain_text("either a cron or an interval")
    await dialog.get_by_label("Or every").clear()
    await click_button(dialog, "Save")
    await expect(page.locator("tbody")).to_contain_text("0 3 1 1 * Asia/Tokyo")
    assert (await client.schedules.describe("a/b")).schedule.overlap == "queue"

    await click_button(page, "Backfill")
    await dialog.get_by_label("First").fill("2020-01-01T00:00")
    await dialog.get_by_label("Last").fill("2020-01-01T03:00")
    await check_width(page)
    await click_button(dialog, "Backfill")
    [run_id] = await wait_until(lambda: list_ids(client, tags=["schedule:a/b"]))
    assert run_id == "a/b@2019-12-31T18:00:00Z"
    assert await client.handle(run_id).result() == "12345678901234567890.10"

    await page.goto("#/runs/perdure:schedule:a%2Fb")
    await expect(page.locator(".heading .buttons")).to_have_text("Manage on the Schedules page")
