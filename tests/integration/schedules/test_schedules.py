import asyncio
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

import perdure
from perdure import workflow
from perdure.schedules import firing_time
from perdure.shared.protocol.requests import Pause
from perdure.shared.schedules import fire_times
from perdure.testing import environment
from tests.support.polling import wait_until

MIDNIGHT = datetime(2030, 1, 1, tzinfo=UTC)
MINUTE = timedelta(minutes=1)
HOUR = timedelta(hours=1)


@dataclass
class Report:
    day: date
    pages: set[int]


@workflow.define
async def job(minutes: int = 0) -> datetime:
    await asyncio.sleep(60 * minutes)
    return firing_time(workflow.info().workflow_id)


@workflow.define(version="2", queue="reports")
async def publish(report: Report) -> Report:
    return report


@pytest.fixture
def hourly():
    """An environment at 00:10 with the schedule "s", which fires on the hour."""

    @asynccontextmanager
    async def open_environment(*args, **options):
        async with environment(job, publish, start=MIDNIGHT + 10 * MINUTE) as env:
            await env.client.schedules.create("s", job, *args, **{"every": HOUR} | options)
            yield env

    return open_environment


async def list_runs(client):
    runs = [run async for run in client.list(tags=["schedule:s"])]
    return sorted(runs, key=lambda run: run.id)


async def list_firing_hours(client):
    return [(firing_time(run.id) - MIDNIGHT) / HOUR for run in await list_runs(client)]


async def simulate_outage(env, duration):
    """Pauses the schedule's workflow for `duration`, as if no decider were running."""
    handle = env.client.handle("perdure:schedule:s")
    await env.advance(1)
    await env.client.session.send_or_raise(Pause(env.client.session.generate_id(), handle.id))
    await env.advance(duration)
    await handle.resume()
    await env.advance(MINUTE)


async def test_each_firing_starts_one_run_on_time(hourly):
    async with hourly(tags=["nightly"]) as env:
        await env.advance(15 * HOUR)
        assert await list_firing_hours(env.client) == list(range(1, 16))
        for run in await list_runs(env.client):
            assert timedelta() <= run.started - firing_time(run.id) < MINUTE
            assert (run.status, run.tags) == ("completed", ("schedule:s", "nightly"))
        info = await env.client.schedules.describe("s")
        assert (info.started, info.upcoming[0]) == (15, MIDNIGHT + 16 * HOUR)
        assert (await env.client.handle("perdure:schedule:s").describe()).continued_from


async def test_cron_keeps_local_time_when_the_clocks_change():
    async with environment(job, start=datetime(2030, 3, 9, tzinfo=UTC)) as env:
        await env.client.schedules.create("s", job, cron="0 9 * * *", timezone="America/New_York")
        ZoneInfo.clear_cache()  # simulates a decider in another process
        await env.advance(48 * HOUR)
        ids = [run.id for run in await list_runs(env.client)]
    assert ids == ["s@2030-03-09T14:00:00Z", "s@2030-03-10T13:00:00Z"]


async def test_a_schedule_continues_when_a_zone_changes_its_rules(monkeypatch):
    async with environment(job, start=MIDNIGHT + MINUTE) as env:
        await env.client.schedules.create("s", job, cron="0 */6 * * *", timezone="Europe/London")
        await env.advance(HOUR)
        monkeypatch.setattr(fire_times, "load_zone", lambda _: ZoneInfo("Etc/GMT-1"))
        await env.advance(23 * HOUR)  # the test environment also replays each decision
        assert await list_firing_hours(env.client) == [6, 12, 17, 23]


@pytest.mark.parametrize(
    ("overlap", "expected"),
    [
        ("skip", [(1, 60, "completed"), (3, 180, "running")]),
        ("queue", [(1, 60, "completed"), (2, 150, "running")]),
        ("replace", [(1, 60, "cancelled"), (2, 120, "cancelled"), (3, 180, "running")]),
        ("allow", [(1, 60, "completed"), (2, 120, "running"), (3, 180, "running")]),
    ],
)
async def test_overlap(hourly, overlap, expected):
    async with hourly(90, overlap=overlap) as env:
        await env.advance(HOUR)
        await env.client.schedules.update("s", grace=30)  # continues as new while a run is open
        await env.advance(2 * HOUR)
        actual = [
            (firing_time(run.id).hour, (run.started - MIDNIGHT) // MINUTE, run.status)
            for run in await list_runs(env.client)
        ]
    assert actual == expected


@pytest.mark.parametrize(
    ("missed", "expected"), [("skip", [15]), ("latest", [14, 15]), ("all", list(range(1, 16)))]
)
async def test_missed_firings(hourly, missed, expected):
    async with hourly(missed=missed) as env:
        await simulate_outage(env, 14 * HOUR)
        await env.advance(HOUR)
        assert await list_firing_hours(env.client) == expected


async def test_firings_during_a_pause_are_dropped(hourly):
    async with hourly(missed="all") as env:
        await env.client.schedules.pause("s")
        await env.advance(3 * HOUR)
        assert (await env.client.schedules.describe("s")).upcoming == []
        await env.client.schedules.resume("s")
        await env.advance(HOUR)
        assert await list_firing_hours(env.client) == [4]


async def test_start_and_end_bound_the_firings(hourly):
    async with hourly(start=MIDNIGHT + 2.5 * HOUR, end=MIDNIGHT + 4 * HOUR) as env:
        await env.advance(9 * HOUR)
        assert await list_firing_hours(env.client) == [2.5, 3.5]
        await env.client.schedules.update("s", end=None)
        await env.advance(HOUR)
        assert await list_firing_hours(env.client) == [2.5, 3.5, 9.5]


async def test_a_trigger_follows_the_overlap_policy_unless_forced(hourly):
    async with hourly(5, paused=True) as env:
        first = await env.client.schedules.trigger("s")
        with pytest.raises(perdure.UpdateRejected, match="still open"):
            await env.client.schedules.trigger("s")
        second = await env.client.schedules.trigger("s", force=True)
        assert {run.id for run in await list_runs(env.client)} == {first, second}


async def test_a_backfill_runs_sequentially_and_repeats_no_firing(hourly):
    async with hourly(5) as env:
        await env.advance(HOUR)
        ids = await env.client.schedules.backfill("s", MIDNIGHT - HOUR, MIDNIGHT + HOUR)
        await env.advance(20 * MINUTE)
        first, second, regular = await list_runs(env.client)
        assert ids == [first.id, second.id, regular.id]
        assert regular.closed < first.started < first.closed <= second.started
        with pytest.raises(perdure.LimitExceeded):
            await env.client.schedules.backfill("s", datetime(1, 1, 2), MIDNIGHT)


async def test_concurrent_updates_change_the_workflow_and_the_timing(hourly):
    report = Report(date(2030, 1, 1), {1, 2})
    async with hourly() as env:
        schedules = env.client.schedules
        await asyncio.gather(
            schedules.update("s", publish, report), schedules.update("s", cron="30 2 * * *")
        )
        await env.advance(3 * HOUR)
        [run] = await list_runs(env.client)
        assert (run.id, run.queue) == ("s@2030-01-01T02:30:00Z", "reports")
        assert await env.client.handle(run.id, workflow=publish).result() == report


async def test_delete_leaves_open_runs_and_frees_the_name(hourly):
    async with hourly(30) as env:
        schedules = env.client.schedules
        await env.advance(HOUR)
        await schedules.delete("s")
        await env.advance(3 * HOUR)
        assert [run.status for run in await list_runs(env.client)] == ["completed"]
        for method in schedules.describe, schedules.delete, schedules.pause:
            with pytest.raises(perdure.WorkflowNotFound, match="no schedule 's'"):
                await method("s")
        await schedules.create("s", job, every=60)
        assert [info.schedule.every async for info in schedules.list()] == [MINUTE]


async def test_invalid_options_are_rejected_at_creation():
    invalid_options = [
        ({}, "either cron or every"),
        ({"cron": "* * * * *", "every": 60}, "not both"),
        ({"cron": "61 * * * *"}, "bad minute"),
        ({"cron": "0 0 31 2 *"}, "bad day-of-month"),
        ({"every": 0.5}, "whole number of seconds"),
        ({"every": 60, "timezone": "Mars/Olympus"}, "unknown time zone"),
        ({"every": 60, "overlap": "sometimes"}, "overlap"),
        ({"every": 60, "timeout": 0}, "timeout"),
        ({"every": 60, "start": MIDNIGHT, "end": MIDNIGHT - HOUR}, "must not be before start"),
    ]
    async with environment(job) as env:
        create = env.client.schedules.create
        for options, message in invalid_options:
            with pytest.raises(ValueError, match=message):
                await create("s", job, **options)
        with pytest.raises(perdure.UnknownWorkflow):
            await create("s", "jbo", every=60)
        with pytest.raises(perdure.PayloadError):
            await create("s", "job", "soon", every=60)
        assert [run async for run in env.client.list()] == []


async def test_no_firing_is_lost_or_duplicated_when_every_role_restarts(engine):
    async def wait_for_runs(client, count):
        await wait_until(lambda: list_runs(client), predicate=lambda runs: len(runs) >= count)

    def create_schedule():
        with perdure.connect_sync(**engine.settings) as client:
            client.schedules.create("s", job, every=1, overlap="queue", missed="all")
            return [info.schedule.name for info in client.schedules.list()]

    async with engine(job) as client:
        assert await asyncio.to_thread(create_schedule) == ["s"]
        await wait_for_runs(client, 1)
    async with engine(job) as client:
        await wait_for_runs(client, 3)
        await client.schedules.pause("s")
        times = [firing_time(run.id) for run in await list_runs(client)]
        assert times == [times[0] + timedelta(seconds=index) for index in range(len(times))]
        assert (await client.schedules.describe("s")).skipped == 0


async def test_update_with_only_arguments_keeps_the_workflow(hourly):
    async with hourly(5, priority=3) as env:
        await env.client.schedules.update("s", None, 7)
        schedule = (await env.client.schedules.describe("s")).schedule
        assert (schedule.workflow, schedule.input, schedule.priority) == ("job", "[7]", 3)
        with pytest.raises(perdure.PayloadError):
            await env.client.schedules.update("s", None, "seven")


async def test_set_tags_keeps_the_schedule_tag():
    @workflow.define
    async def retag(continues: bool) -> None:
        workflow.set_tags(f"continues={continues}")
        if continues:
            workflow.continue_as_new(False)

    async with environment(retag) as env:
        await env.client.schedules.create("s", retag, True, every=HOUR, tags=["old"])
        await env.client.handle(await env.client.schedules.trigger("s")).result()
        assert [run.tags for run in await list_runs(env.client)] == [
            ("schedule:s", "continues=False")
        ]
        manual = await env.client.start(retag, False, tags=["schedule:s"])
        await manual.result()
        assert (await manual.describe()).tags == ("continues=False",)


async def test_schedules_do_not_count_toward_the_limit_of_a_repair():
    async with environment(job) as env:
        handles = [await env.client.start(job, 60) for _ in range(3)]
        await env.advance(1)
        await env.client.schedules.create("s", job, every=HOUR)
        results = await env.client.repair("pause", limit=2)
        assert len(results) == 2
        assert {result.id for result in results} < {handle.id for handle in handles}


async def test_create_can_replace_the_definition_and_keep_the_state(hourly):
    async with hourly(tags=["old"], if_exists="update") as env:
        schedules = env.client.schedules
        await env.advance(HOUR)
        await schedules.pause("s")
        for _ in range(2):
            await schedules.create("s", job, 5, cron="0 9 * * *", if_exists="update")
        info = await schedules.describe("s")
        assert (info.paused, info.started, info.schedule.cron) == (True, 1, "0 9 * * *")
        assert (info.schedule.every, info.schedule.tags, info.schedule.input) == (None, (), "[5]")
        with pytest.raises(ValueError, match="if_exists"):
            await schedules.create("s", job, every=HOUR, if_exists="attach")


async def test_a_schedule_without_a_decider_is_listed_as_blocked(engine):
    async with engine(job) as client:
        await client.schedules.create("served", job, every=HOUR)
        await client.schedules.create("moved", job, 1, every=HOUR)
        await client.schedules.update("moved", job, 2, queue="unserved")
        await client.schedules.create("new", job, 3, every=HOUR, queue="unserved", paused=True)
        infos = [info async for info in client.schedules.list()]
        assert [(info.schedule.input, info.paused, info.blocked) for info in infos] == [
            ("[2]", False, "no decider serves queue unserved"),
            ("[3]", True, "no decider serves queue unserved"),
            ("[]", False, None),
        ]
        assert await client.schedules.describe("new") == infos[1]
