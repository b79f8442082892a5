import json

import pytest

from perdure import testing
from perdure.shared.config.settings import Settings
from perdure.telemetry.logs import configure_logging
from tests.integration.telemetry import app
from tests.unit.telemetry.support import restore_logging  # noqa: F401

pytestmark = pytest.mark.usefixtures("restore_logging")


async def test_json_lines_carry_run_ids_and_replay_adds_none(capsys):
    configure_logging(Settings(log_format="JSON"))
    async with testing.environment(app) as env:  # which replays every decision
        handle = await env.client.start(app.checkout, id="order-1")
        await handle.result()
    lines = [json.loads(line) for line in capsys.readouterr().err.splitlines()]
    app_lines = [line for line in lines if line["logger"] == "shop"]
    assert [(line["message"], line.get("attempt")) for line in app_lines] == [
        ("checking out", None),
        ("charging", 1),
        ("charging", 2),
    ]
    assert {(line["workflow_id"], line["run_id"]) for line in app_lines} == {
        ("order-1", handle.run_id)
    }
