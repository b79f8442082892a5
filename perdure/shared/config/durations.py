"""Parses a duration from a command-line option or an environment variable."""

import re
from datetime import timedelta

import msgspec

UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3_600, "d": 86_400, "w": 604_800}
_AMOUNT_PATTERN = r"(\d+(?:\.\d+)?)\s*(ms|[smhdw])\s*"


def has_units(text: str) -> bool:
    return re.fullmatch(f"(?:{_AMOUNT_PATTERN})+", text) is not None


def parse_duration(text: str) -> timedelta:
    """Accepts a number of seconds, amounts with units such as "1h30m", or ISO 8601."""
    try:
        if has_units(text):
            amounts = re.findall(_AMOUNT_PATTERN, text)
            return timedelta(seconds=sum(float(n) * UNIT_SECONDS[unit] for n, unit in amounts))
        if re.fullmatch(r"[\d.]+", text):
            return timedelta(seconds=float(text))
        if (duration := msgspec.convert(text, timedelta)) >= timedelta():
            return duration
    except OverflowError:
        raise ValueError(f"duration {text!r} is too long; the maximum is {timedelta.max}") from None
    except ValueError, msgspec.ValidationError:
        pass
    raise ValueError(f"{text!r} is not a duration such as 90s, 15m, 1h30m or 7d")
