"""Runs `examples/agent` with its documented command, and uses its page in Chromium."""

import sys
from contextlib import ExitStack

import pytest
from playwright.async_api import async_playwright, expect

from tests.integration.agents.provider_server import API_KEY, Reply, start_provider_server
from tests.integration.console.conftest import chromium  # noqa: F401
from tests.support.managed_process import ManagedProcess, accepts_connections, find_free_port
from tests.support.processes import CHECKOUT, Processes

pytestmark = pytest.mark.timeout(480)  # It may have to install Chromium.


@pytest.fixture
async def page(request):
    async with async_playwright() as playwright:
        executable = request.getfixturevalue("chromium")
        browser = await playwright.chromium.launch(executable_path=executable)
        page, errors = await browser.new_page(), []
        page.on("pageerror", errors.append)
        expect.set_options(timeout=30_000)
        yield page
        assert errors == []


async def send_prompt(page, text):
    await page.get_by_label("Message").fill(text)
    await page.get_by_role("button", name="Send").click()


async def test_the_chat_survives_a_kill_and_takes_a_model_by_name(page, tmp_path):
    port, log_path = find_free_port(), tmp_path / "server.log"
    async with start_provider_server() as provider:
        env = {"PERDURE_DB": str(tmp_path / "perdure.db"), "OPENAI_API_KEY": API_KEY}
        with Processes(env | {"OPENAI_BASE_URL": provider.url}) as processes, ExitStack() as stack:

            def start_example(*arguments):
                command = [sys.executable, "examples/agent/app.py", f"--port={port}", *arguments]
                process = ManagedProcess(command, log_path, env=processes.env, cwd=CHECKOUT)
                stack.enter_context(process)
                process.wait_until(lambda: accepts_connections(port), "the example's server")
                return process

            server, answers = start_example(), page.locator(".answer")
            await page.goto(f"http://127.0.0.1:{port}")
            await send_prompt(page, "Refund order 7")
            await page.get_by_role("button", name="Approve").click()
            await expect(answers).to_contain_text("Order 7")
            server.kill()
            assert "today?" not in await answers.text_content()

            server = start_example("--model", "openai-chat:gpt-4o")
            expected = ["Order 7 is refunded. Is there anything else that I can do for you today?"]
            await expect(answers).to_have_text(expected)
            assert server.log.count("refunded order 7") == 1

            provider.replies = [Reply(("You are ", "welcome."))]
            await send_prompt(page, "Thanks")
            await expect(answers).to_have_text([*expected, "You are welcome."])
            await page.reload()
            await expect(answers).to_have_text([*expected, "You are welcome."])
            assert "Refund order 7" in str(provider.requests[0].body["messages"])
