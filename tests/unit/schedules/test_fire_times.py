from datetime import UTC, datetime, timedelta
from itertools import islice

import pytest

from perdure.schedules import Schedule, firing_time
from perdure.shared.schedules import fire_times
from perdure.shared.schedules.records import State, build_firing_id


def parse_utc(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


def list_next_firings(count, after, **fields):
    times = fire_times.iter_after(Schedule("s", "w", **fields), parse_utc(after))
    return [f"{time:%m-%d %H:%M}" for time in islice(times, count)]


@pytest.mark.parametrize(
    ("cron", "after", "expected"),
    [
        # New York goes from UTC-5 to UTC-4 on 10 March 2030, and back on 3 November.
        ("0 9 * * *", "2030-03-09", ["03-09 14:00", "03-10 13:00"]),
        ("30 2 * * *", "2030-03-09", ["03-09 07:30", "03-10 07:00", "03-11 06:30"]),
        ("30 1 * * *", "2030-11-02", ["11-02 05:30", "11-03 05:30", "11-04 06:30"]),
        ("30 1 * * *", "2030-11-03T06:10", ["11-04 06:30"]),
        ("30 * * * *", "2030-11-03T05:00", ["11-03 05:30", "11-03 06:30", "11-03 07:30"]),
        ("30 * * * *", "2030-03-10T06:00", ["03-10 06:30", "03-10 07:30", "03-10 08:30"]),
        ("@daily", "2030-01-01", ["01-01 05:00", "01-02 05:00"]),
    ],
)
def test_cron_through_daylight_saving(cron, after, expected):
    assert (
        list_next_firings(len(expected), after, cron=cron, timezone="America/New_York") == expected
    )


def test_intervals_count_from_the_start_or_else_the_epoch():
    hourly = {"every": timedelta(hours=1)}
    assert list_next_firings(2, "2030-01-01T00:20", **hourly) == ["01-01 01:00", "01-01 02:00"]
    bounds = {"start": parse_utc("2030-01-02T00:05"), "end": parse_utc("2030-01-02T01:05")}
    assert list_next_firings(9, "2030-01-01", **hourly, **bounds) == ["01-02 00:05", "01-02 01:05"]


@pytest.mark.parametrize("timing", [{"cron": "0 * * * *"}, {"every": timedelta(hours=1)}])
@pytest.mark.parametrize(
    ("missed", "backlog", "first"),
    [
        ("skip", [], "2040-01-01T06:00"),
        ("latest", ["2040-01-01T05:00"], "2040-01-01T06:00"),
        ("all", [], "2030-01-01T01:00"),
    ],
)
def test_planning_after_a_ten_year_outage(timing, missed, backlog, first):
    state = State(Schedule("s", "w", missed=missed, **timing), cursor=parse_utc("2030-01-01"))
    fire_times.update_plan(state, parse_utc("2040-01-01T05:30"))
    assert state.backlog == [parse_utc(time) for time in backlog]
    assert state.planned[0] == parse_utc(first)


def test_a_firing_within_the_grace_is_not_missed():
    state = State(
        Schedule("s", "w", cron="0 * * * *", missed="skip"), cursor=parse_utc("2030-01-01")
    )
    fire_times.update_plan(state, parse_utc("2030-01-01T05:00:40"))
    assert state.planned[0] == parse_utc("2030-01-01T05:00")


def test_firing_time_parses_the_time_from_a_workflow_id():
    time = parse_utc("2030-01-01T05:00")
    assert firing_time(build_firing_id("a@b+c", time)) == time
    assert firing_time(build_firing_id("a", time) + "+manual-1") == time
    with pytest.raises(ValueError, match="not the id of a scheduled run"):
        firing_time("order-1")


@pytest.mark.parametrize(
    ("now", "expected"),
    [
        ("2027-10-31T00:29", "2027-10-30T00:30"),
        ("2027-10-31T01:02", "2027-10-31T00:30"),  # in the repeated hour
        ("2027-10-31T01:45", "2027-10-31T00:30"),
        ("2028-03-26T01:02", "2028-03-26T01:00"),  # after the skipped hour
    ],
)
def test_the_latest_missed_firing_around_a_clock_change(now, expected):
    schedule = Schedule("s", "w", cron="30 2 * * *", timezone="Europe/Paris")
    state = State(schedule, cursor=parse_utc("2027-10-01"))
    fire_times.update_plan(state, parse_utc(now))
    assert state.backlog == [parse_utc(expected)]


@pytest.mark.parametrize("cron", ["30 2 * * *", "15,45 1-3 * * *", "*/20 * * * *", "7 30 2 * * *"])
@pytest.mark.parametrize(
    ("timezone", "day"),
    [
        ("Europe/Paris", "2027-10-30"),
        ("Europe/Paris", "2028-03-25"),
        ("Australia/Lord_Howe", "2028-04-01"),
    ],
)
def test_the_latest_missed_firing_is_one_that_was_planned(cron, timezone, day):
    schedule = Schedule("s", "w", cron=cron, timezone=timezone)
    cursor = parse_utc(day) - timedelta(days=2)
    times = list(fire_times.iter_between(schedule, cursor, cursor + timedelta(days=5)))
    for minutes in range(12 * 60, 28 * 60, 23):
        state, now = State(schedule, cursor=cursor), parse_utc(day) + timedelta(minutes=minutes)
        fire_times.update_plan(state, now)
        assert state.backlog == [max(time for time in times if time <= now)]
        assert state.planned[0] == min(time for time in times if time > now)
