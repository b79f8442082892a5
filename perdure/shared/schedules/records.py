"""A schedule's definition, its stored state, and the ids of the workflows that it starts."""

from datetime import datetime, timedelta
from typing import Literal

from msgspec import Struct

from perdure.shared.protocol.id_conflicts import SCHEDULE_ID_PREFIX

type OverlapPolicy = Literal["skip", "queue", "replace", "allow"]
type MissedPolicy = Literal["latest", "skip", "all"]

WORKFLOW_TYPE = "perdure.schedule"
ID_PREFIX = SCHEDULE_ID_PREFIX
TAG_PREFIX = "schedule:"
MAX_NAME_LENGTH = 200
MAX_PENDING_FIRINGS = 10_000


class Schedule(Struct, frozen=True):
    """What to run and when. Exactly one of `cron` and `every` is set."""

    name: str
    workflow: str
    input: str = "[]"  # the encoded arguments
    cron: str | None = None
    every: timedelta | None = None
    timezone: str = "UTC"
    start: datetime | None = None
    end: datetime | None = None
    overlap: OverlapPolicy = "skip"
    missed: MissedPolicy = "latest"
    grace: timedelta = timedelta(minutes=1)  # a firing that is later than this counts as missed
    version: str = ""
    queue: str = "default"
    timeout: timedelta | None = None
    priority: int = 0
    tags: tuple[str, ...] = ()


class State(Struct, omit_defaults=True):
    """The input of each run of a schedule's workflow. Times are in UTC."""

    schedule: Schedule
    cursor: datetime  # every firing up to this time has been processed
    revision: int = 0
    paused: bool = False
    planned: list[datetime] = []  # the next fire times
    ended: bool = False  # no fire time remains
    queued: list[datetime] = []  # fired on time, and wait for the open run to close
    backlog: list[datetime] = []  # missed or backfilled
    running: str | None = None
    recent: list[str] = []
    started: int = 0
    skipped: int = 0


class ScheduleInfo(Struct, frozen=True):
    schedule: Schedule
    paused: bool
    upcoming: list[datetime]  # in the schedule's time zone
    waiting: int  # firings that are due and have not started
    running: str | None  # the workflow id of the latest run, while it is open
    recent: list[str]  # workflow ids, oldest first
    started: int
    skipped: int
    blocked: str | None = None  # why it cannot fire; the counts and run ids may then be outdated


def build_firing_id(name: str, time: datetime) -> str:
    return f"{name}@{time:%Y-%m-%dT%H:%M:%SZ}"


def firing_time(workflow_id: str) -> datetime:
    """Returns a scheduled run's nominal fire time, even if it started late or was backfilled."""
    try:
        return datetime.fromisoformat(workflow_id.rpartition("@")[2].partition("+")[0])
    except ValueError:
        raise ValueError(f"{workflow_id!r} is not the id of a scheduled run") from None
