"""Configures standard logging, and adds the ids of the originating run to each record."""

import json
import logging
import sys
from datetime import UTC, datetime

from perdure.shared.config.settings import Settings
from perdure.shared.errors import SettingsError

HANDLER_NAME = "perdure"
RUN_FIELDS = ("workflow_id", "run_id", "activity", "attempt")
_STANDARD_FIELDS = frozenset({*vars(logging.makeLogRecord({})), "message", "asctime"})
# Control characters are escaped, so that logged user text cannot send commands to a terminal.
_ESCAPES = {
    code: f"\\x{code:02x}" for code in [*range(32), *range(127, 160)] if chr(code) not in "\n\t"
}


class RunIds(logging.Filter):
    """A handler filter that sets the `RUN_FIELDS` of every record, to None outside a run."""

    def filter(self, record: logging.LogRecord) -> bool:
        run_ids: dict[str, object] = {}
        # Not imported: if nothing else has loaded this module, no attempt can be running.
        module = sys.modules.get("perdure.activity_worker.execution.context_propagation")
        if module is not None and (attempt := module.get_current_attempt()) is not None:
            task = attempt.task
            values = (task.task_token.workflow_id, task.run_id, task.activity.name, task.attempt)
            run_ids = dict(zip(RUN_FIELDS, values, strict=True))
        for name in RUN_FIELDS:
            vars(record).setdefault(name, run_ids.get(name))
        return True


class TextFormatter(logging.Formatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(name)s: %(message)s")

    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = vars(record)
        ids = [f"{name}={fields[name]!r}" for name in RUN_FIELDS if fields.get(name) is not None]
        return super().formatMessage(record) + (f" [{' '.join(ids)}]" if ids else "")

    def format(self, record: logging.LogRecord) -> str:
        # Continuation lines are indented, so that a message cannot forge another record.
        return super().format(record).translate(_ESCAPES).replace("\n", "\n  ")


class JsonFormatter(logging.Formatter):
    """Writes one JSON object per line, with the run's ids and the fields passed as `extra`."""

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC)
        entry: dict[str, object] = {
            "time": time.isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
        }
        for name, value in vars(record).items():
            if name not in _STANDARD_FIELDS and value is not None:
                entry.setdefault(name, _to_json_value(value))
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        elif record.exc_text:
            entry["exception"] = record.exc_text
        if record.stack_info:
            entry["stack"] = record.stack_info
        return json.dumps(entry, default=str)


def _to_json_value(value: object) -> object:
    try:
        json.dumps(value, default=str, allow_nan=False)
    except TypeError, ValueError:
        return repr(value)
    return value


def configure_logging(settings: Settings, default_level: str = "INFO") -> None:
    """Sends all log records to stderr, with the format and the level in `settings`."""
    formatters = {"text": TextFormatter, "json": JsonFormatter}
    formatter = formatters.get(settings.log_format.lower())
    if formatter is None:
        raise SettingsError(f"PERDURE_LOG_FORMAT must be text or json, got {settings.log_format!r}")
    name = settings.log_level or default_level
    level = logging.getLevelNamesMapping().get(name.upper())
    if level is None:
        raise SettingsError(
            f"PERDURE_LOG_LEVEL must be debug, info, warning or error, got {name!r}"
        )
    handler = logging.StreamHandler()
    handler.addFilter(RunIds())
    handler.setFormatter(formatter())
    root = logging.getLogger()
    for previous in [other for other in root.handlers if other.name == HANDLER_NAME]:
        root.removeHandler(previous)
    handler.name = HANDLER_NAME
    root.addHandler(handler)
    root.setLevel(level)
