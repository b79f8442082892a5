"""Source lines, as the console's Source card and its tracebacks show them."""

import importlib
import sys

import pytest

from perdure import WorkflowFailed
from tests.support.polling import wait_until

APP_SOURCE = """\
from edited_helpers import wait_until_ready
from perdure import Failure, workflow

@workflow.define
class Edited:
    is_ready = False

    async def run(self) -> None:
        await wait_until_ready(self)
        raise Failure("original")

    @workflow.signal
    def set_ready(self) -> None:
        self.is_ready = True
"""
HELPER_SOURCE = """\
from perdure import workflow

async def wait_until_ready(run):
    await workflow.wait_until(lambda: run.is_ready)
"""


async def list_source_lines(handle):
    [task] = await wait_until(handle.stack)
    return [frame["source"] for frame in task["frames"]]


async def test_stacks_and_tracebacks_show_the_running_code_after_an_edit(
    embedded_engine, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(tmp_path)
    files = {tmp_path / "edited_app.py": APP_SOURCE, tmp_path / "edited_helpers.py": HELPER_SOURCE}
    for path, source in files.items():
        path.write_text(source)
    module = importlib.import_module("edited_app")
    async with embedded_engine(module) as client:
        for path, source in files.items():
            path.write_text("# edited\n" * 3 + source.replace("(self)\n", "(run=self)\n"))
        handle = await client.start("Edited")
        assert await list_source_lines(handle) == [
            "await wait_until_ready(self)",
            "await workflow.wait_until(lambda: run.is_ready)",
        ]
        await handle.signal("set_ready")
        with pytest.raises(WorkflowFailed):
            await handle.result()
        assert 'raise Failure("original")' in (await handle.describe()).failure.traceback

    # Only the reloaded module runs its new text.
    async with embedded_engine(importlib.reload(module)) as client:
        assert await list_source_lines(await client.start("Edited")) == [
            "await wait_until_ready(run=self)",
            "await workflow.wait_until(lambda: run.is_ready)",
        ]
    del sys.modules["edited_app"], sys.modules["edited_helpers"]
