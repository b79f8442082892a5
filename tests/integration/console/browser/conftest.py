"""The console in Chromium. A script error, or a request to another origin, fails the test.

A new tab costs about a second of CPU time, so the tests share one, and its port. Each test has its
own engine and server.
"""

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect

from perdure.console.server import format_url, run_server
from perdure.engine.http_server import create_listener
from tests.integration.console import app
from tests.integration.console.conftest import TOKEN
from tests.integration.console.test_roles import NAMED_TOKENS
from tests.support.managed_process import LOOPBACK

# One browser serves every module here, so each module's `pytestmark` selects the session's loop.
# The first test may have to install Chromium.
BROWSER_MARKS = [pytest.mark.asyncio(loop_scope="session"), pytest.mark.timeout(480)]
# Shortens the console's poll interval, which is a second or more. Toasts and read timeouts are
# longer, and are shortened only while a test sets `maxShortenedMs`.
FAST_POLLING_SCRIPT = """{
  const setTimer = setTimeout;
  const isShortened = (ms) => ms >= 1000 && ms < (window.maxShortenedMs ?? 5000);
  window.setTimeout = (callback, ms) => setTimer(callback, isShortened(ms) ? ms / 8 : ms);
}"""
# Leaving the current page closes its dialogs and ends its requests.
RESET_SCRIPT = """() => {
  location.hash = "#/no_page";
  document.getElementById("toast").textContent = "";
  sessionStorage.clear();
  delete window.maxShortenedMs;
}"""
DESKTOP_VIEWPORT = {"width": 1280, "height": 720}

expect.set_options(timeout=30_000)


@pytest.fixture(scope="package")
def listener():
    with create_listener(LOOPBACK, 0, has_secret=True) as listener:
        yield listener


@pytest_asyncio.fixture(scope="package", loop_scope="session")
async def shared_page(chromium, listener):
    """Yields the page, and the list to which its errors are appended."""
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium)
        base_url, errors = format_url(listener), []
        page = await browser.new_page(base_url=base_url)
        page.on("pageerror", errors.append)
        page.on("console", lambda log: "Failed to load" in log.text or errors.append(log.text))
        page.on("request", lambda request: base_url in request.url or errors.append(request.url))
        await page.add_init_script(FAST_POLLING_SCRIPT)
        yield page, errors


@pytest.fixture
def app_module():
    return app


@pytest_asyncio.fixture(loop_scope="session")
async def client(engine, app_module):
    app.declined_cards.clear()
    async with engine(app_module) as client:
        yield client


@pytest_asyncio.fixture(loop_scope="session")
async def page(shared_page, listener, client):
    page, errors = shared_page
    errors.clear()
    async with run_server(client, listener.dup(), "test", TOKEN, NAMED_TOKENS):
        await page.set_viewport_size(DESKTOP_VIEWPORT)
        await page.goto(f"#token={TOKEN}")
        await expect(page.get_by_text("No runs yet")).to_be_visible()
        yield page
        await page.unroute_all(behavior="ignoreErrors")
        await page.evaluate(RESET_SCRIPT)
    assert errors == []


async def click_button(scope, name):
    await scope.get_by_role("button", name=name, exact=True).click()
