"""Schedules: a built-in workflow that starts runs on a cron expression or at an interval."""

from perdure.shared.schedules.records import Schedule, ScheduleInfo, firing_time

__all__ = ["Schedule", "ScheduleInfo", "firing_time"]
