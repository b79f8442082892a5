"""Computes a schedule's fire times. Only this module reads the time zone database."""

from bisect import bisect_left
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from itertools import count, islice, takewhile
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from perdure.shared.schedules.records import Schedule, State

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MICROSECOND = timedelta(microseconds=1)
SECOND = timedelta(seconds=1)
# Few fire times are planned ahead, so that a change in a zone's rules soon takes effect.
MAX_PLANNED_FIRINGS = 100
MAX_PLAN_SPAN = timedelta(hours=12)
CRON_MACROS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}


def load_zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except KeyError, ValueError, OSError:
        raise ValueError(f"unknown time zone {name!r}; use a name like 'Europe/Paris'") from None


def get_timing(schedule: Schedule) -> tuple[object, ...]:
    """Returns the fields that determine the fire times."""
    return schedule.cron, schedule.every, schedule.timezone, schedule.start, schedule.end


def validate_timing(schedule: Schedule) -> None:
    load_zone(schedule.timezone)
    cron, every = schedule.cron, schedule.every
    if (cron is None) == (every is None):
        raise ValueError("a schedule needs either cron or every, and not both")
    if every is not None and (every < SECOND or every % SECOND):
        raise ValueError(f"every must be a whole number of seconds, at least 1, got {every}")
    if schedule.grace < SECOND:
        raise ValueError(f"grace must be at least 1 second, got {schedule.grace}")
    if schedule.start and schedule.end and schedule.end < schedule.start:
        raise ValueError(f"end ({schedule.end}) must not be before start ({schedule.start})")
    if cron is not None:
        try:
            first_time = next(_iter_cron(schedule, EPOCH), None)
        except CronSimError as error:
            raise ValueError(f"cron expression {cron!r}: {str(error).lower()}") from None
        if first_time is None:
            raise ValueError(f"cron expression {cron!r} never fires")


def iter_after(schedule: Schedule, after: datetime) -> Iterator[datetime]:
    """Yields every fire time later than `after`, in order and in UTC."""
    if schedule.start:
        after = max(after, schedule.start - MICROSECOND)
    if every := schedule.every:
        first = _floor_to_interval(schedule, every, after)
        times: Iterator[datetime] = (first + every * index for index in count(1))
    else:
        times = _iter_cron(schedule, after)
    try:
        for time in times:
            if schedule.end and time > schedule.end:
                return
            if time > after:  # in a repeated DST hour, CronSim can return an earlier time
                yield time
                after = time
    except OverflowError:
        return


def iter_between(schedule: Schedule, first: datetime, last: datetime) -> Iterator[datetime]:
    return takewhile(lambda time: time <= last, iter_after(schedule, first - MICROSECOND))


def update_plan(state: State, now: datetime) -> None:
    """Applies the `missed` policy, and computes the next fire times."""
    schedule, cursor = state.schedule, state.cursor
    oldest = next(iter_after(schedule, cursor), None)
    if oldest and now - oldest > schedule.grace and not state.paused:
        if schedule.missed == "skip":
            cursor = now - schedule.grace - MICROSECOND
        elif schedule.missed == "latest":
            state.backlog.append(_find_latest_time(schedule, oldest, now))
            cursor = now
    times = list(islice(iter_after(schedule, cursor), MAX_PLANNED_FIRINGS))
    state.planned = [time for time in times if time - times[0] < MAX_PLAN_SPAN]
    state.cursor, state.ended = cursor, not times


def _find_latest_time(schedule: Schedule, oldest: datetime, now: datetime) -> datetime:
    """Bisects with `iter_after`, because CronSim's reverse order is wrong in a repeated hour."""

    def has_no_later_firing(offset_s: int) -> bool:
        next_time = next(iter_after(schedule, oldest + offset_s * SECOND), None)
        return next_time is None or next_time > now

    offsets_s = range((now - oldest) // SECOND)
    return oldest + bisect_left(offsets_s, True, key=has_no_later_firing) * SECOND


def _floor_to_interval(schedule: Schedule, every: timedelta, time: datetime) -> datetime:
    return time - (time - (schedule.start or EPOCH)) % every


def _iter_cron(schedule: Schedule, origin: datetime) -> Iterator[datetime]:
    expression = schedule.cron or ""
    local_time = origin.astimezone(load_zone(schedule.timezone))
    times = CronSim(CRON_MACROS.get(expression.strip().lower(), expression), local_time)
    return (time.astimezone(UTC) for time in times)
