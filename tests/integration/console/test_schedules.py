from datetime import UTC, datetime, timedelta

import pytest

from perdure import RepairRefused
from tests.integration.console import app
from tests.integration.console.conftest import serve_console
from tests.integration.console.test_api import post_json

AMOUNT = "12345678901234567890.10"
SCHEDULE_ID = "perdure:schedule:nightly"


async def run_schedule(client, name):
    return await client.handle(await client.schedules.trigger(name, force=True)).result()


async def test_create_and_update_keep_the_digits_of_a_decimal(engine):
    headers = {"Content-Type": "application/json"}
    async with engine(app) as client, serve_console(client) as http:
        body = f'{{"name": "a/b", "workflow": "format_amount", "every": 9e6, "args": [{AMOUNT}]}}'
        (await http.post("api/schedules", content=body, headers=headers)).raise_for_status()
        assert await run_schedule(client, "a/b") == AMOUNT
        for args, expected in ("[19.90]", "19.90"), ("null", "19.90"), ("[]", "0"):
            body = f'{{"args": {args}}}'
            await http.patch("api/schedules/a%2Fb", content=body, headers=headers)
            assert await run_schedule(client, "a/b") == expected


async def test_an_update_changes_only_the_fields_that_are_sent(client, http):
    end = datetime(2999, 1, 1, tzinfo=UTC)
    await client.schedules.create("nightly", app.run_echo, 1, cron="0 3 * * *", end=end, timeout=9)
    response = await http.patch("api/schedules/nightly", json={"every": 9e6, "timeout": None})
    assert response.status_code == 200
    schedule = (await client.schedules.describe("nightly")).schedule
    assert (schedule.cron, schedule.every, schedule.timeout) == (None, timedelta(seconds=9e6), None)
    assert (schedule.input, schedule.end) == ("[1]", end)
    for name, body, status in [
        ("nightly", {"cron": "daily"}, 400),
        ("nightly", {"workflow": "perdure.schedule", "args": [{}]}, 400),
        ("absent", {"every": 60}, 404),
    ]:
        assert (await http.patch(f"api/schedules/{name}", json=body)).status_code == status, body


async def test_a_backfill_reads_times_in_the_time_zone_of_the_schedule(client, http):
    options = {"cron": "0 3 * * *", "timezone": "Asia/Tokyo"}
    await client.schedules.create("nightly", app.run_echo, 1, **options)
    bounds = {"first": "2020-01-02T03:00", "last": "2020-01-03T03:00"}
    assert await post_json(http, "schedules/nightly/backfill", **bounds) == {
        "ids": ["nightly@2020-01-01T18:00:00Z", "nightly@2020-01-02T18:00:00Z"]
    }


async def test_the_workflow_of_a_schedule_cannot_be_paused_forked_or_retried(client, http):
    await client.schedules.create("nightly", app.run_echo, 1, cron="0 3 * * *")
    for action, body in ("pause", {}), ("fork", {"event_id": 1}):
        response = await http.post(f"api/runs/{SCHEDULE_ID}/{action}", json=body)
        assert (response.status_code, response.json()["error"]) == (409, "RepairRefused")
        assert "use the schedule's operations" in response.json()["message"]
    run_id = (await client.handle(SCHEDULE_ID).describe()).run_id
    entry = {"id": SCHEDULE_ID, "run_id": run_id, "done": False, "note": "would pause"}
    for dry_run in True, False:
        body = await post_json(http, "repairs", action="pause", dry_run=dry_run, plan=[entry])
        assert "belongs to a schedule" in body["repairs"][0]["note"]
    await client.schedules.delete("nightly")
    with pytest.raises(RepairRefused, match="belongs to a schedule"):
        await client.handle(SCHEDULE_ID).retry()
    with pytest.raises(RepairRefused, match="belongs to a schedule"):
        await (await client.start(app.Cart)).fork(1, id="perdure:schedule:other")


async def test_a_create_updates_an_existing_schedule_only_if_requested(client, http):
    await client.schedules.create("nightly", app.run_echo, 1, cron="0 3 * * *")
    body = {"name": "nightly", "workflow": "run_echo", "args": [2], "cron": "0 4 * * *"}
    assert (await http.post("api/schedules", json=body)).is_client_error
    (await http.post("api/schedules", json=body | {"if_exists": "update"})).raise_for_status()
    assert (await client.schedules.describe("nightly")).schedule.cron == "0 4 * * *"
