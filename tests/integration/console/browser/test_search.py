"""Finding runs on the list page."""

import asyncio
import re
from datetime import UTC, datetime

from playwright.async_api import expect

from perdure.starter.visibility import listing
from tests.integration.console import app
from tests.integration.console.browser.conftest import BROWSER_MARKS, click_button

pytestmark = BROWSER_MARKS


def locate_ids(page):
    return page.locator("td[data-label=Id] > a:not(.tag)")


async def submit_text(page, label, text):
    await page.get_by_label(label, exact=True).fill(text)
    await page.keyboard.press("Enter")


async def test_runs_are_found_by_part_of_an_id_or_by_a_pasted_id(client, page):
    for workflow_id in "order-41", "order-42", "reorder-42b":
        await client.run(app.run_echo, 1, id=workflow_id)
    await submit_text(page, "Part of an id", "der-42")
    await expect(locate_ids(page)).to_have_text(["reorder-42b", "order-42"])
    await expect(page.locator(".list-summary")).to_have_text("2 runs")
    await page.get_by_role("combobox").first.select_option("starts with")
    await submit_text(page, "Part of an id", " order-42\t ")
    await expect(locate_ids(page)).to_have_text(["order-42"])
    await page.get_by_role("link", name="failed", exact=True).click()
    await expect(page.get_by_text("No runs match")).to_be_visible()
    await page.get_by_role("link", name="Open order-42").click()
    await expect(page.get_by_role("heading", name="order-42")).to_be_visible()


async def test_attributes_are_shown_searched_and_used_as_a_repair_filter(client, page):
    await page.set_viewport_size({"width": 360, "height": 720})
    attributes = {"customer": 'c-"42" é', "is_paid": True, "number": 2**62 + 1, "zone": "x" * 200}
    attributes["paid_at"] = datetime(2030, 1, 2, 3, 4, 5, 6, UTC)
    await client.start(app.Cart, id="match", attributes=attributes)
    await client.start(app.Cart, id="other", attributes={"is_paid": False, "number": 2**62})
    for text in 'customer: c-"42" é', "is_paid: True", "paid_at: 2030", f"number: {2**62 + 1}":
        await page.goto("#/runs/match")
        await page.locator(".properties").get_by_role("link", name=text).click()
        await expect(locate_ids(page)).to_have_text(["match"])
    await expect(page.locator("tbody")).to_contain_text("is_paid: True")
    assert await page.evaluate("document.documentElement.scrollWidth") == 360

    await submit_text(page, "Attributes", 'customer == "😀" and amount >> 1')
    await expect(page.locator(".expression-error pre")).to_contain_text("amount >> 1")
    await expect(page.locator("mark")).to_have_text("a")
    await page.keyboard.type("|")
    await expect(page.get_by_label("Attributes")).to_have_value(re.compile(r"and \|amount"))

    await submit_text(page, "Attributes", "is_paid == False")
    await expect(locate_ids(page)).to_have_text(["other"])
    await click_button(page, "Repair these…")
    await page.get_by_role("dialog").get_by_label("Action").select_option("pause")
    await click_button(page, "Dry run")
    await expect(page.get_by_text("Would apply to 1 of 1 run.")).to_be_visible()


async def test_counts_retrying_and_a_long_scan_cover_every_run(client, page, monkeypatch):
    await client.start(app.transfer, id="oldest-needle")
    await asyncio.gather(*(client.start(app.Cart, id=f"cart-{index}") for index in range(300)))
    await expect(page.locator(".list-summary")).to_contain_text("301 runs")
    await page.get_by_role("link", name="retrying", exact=True).click()
    await expect(locate_ids(page)).to_have_text(["oldest-needle"])

    monkeypatch.setattr(listing, "MAX_PAGE_COST", 1)
    await page.route(re.compile(r"/api/runs\?.*cursor="), lambda route: route.abort())
    await page.goto("#/runs?id_contains=needle")
    await expect(page.locator(".list-summary")).to_contain_text(re.compile(r"Scanned \d+ runs"))
    await expect(page.get_by_text("No runs match")).to_have_count(0)
    await page.unroute_all()
    await expect(locate_ids(page)).to_have_text(["oldest-needle"])
    await client.start(app.Cart, id="newest-needle")
    await click_button(page, "Search again")
    await expect(locate_ids(page)).to_have_text(["newest-needle", "oldest-needle"])
