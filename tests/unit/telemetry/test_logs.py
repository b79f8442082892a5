import json
import logging

import pytest

from perdure import SettingsError
from perdure.shared.config.settings import Settings
from perdure.telemetry.logs import configure_logging
from tests.unit.telemetry.support import restore_logging  # noqa: F401

pytestmark = pytest.mark.usefixtures("restore_logging")
logger = logging.getLogger("shop")


def test_json_is_valid_for_any_logged_value(capsys):
    logging.getLogger().handlers.clear()  # pytest's handler would report the surrogate.
    configure_logging(Settings(log_format="json"))
    extra = {"ratio": float("nan"), "keys": {(1, 2): 3}, "level": "forged", "order": {"id": 7}}
    logger.error("two\nlines \ud800", extra=extra, exc_info=ValueError("bad"))
    [line] = capsys.readouterr().err.splitlines()
    entry = json.loads(line, parse_constant=pytest.fail)
    assert (entry["level"], entry["order"]) == ("ERROR", {"id": 7})
    assert "ValueError: bad" in entry["exception"]


def test_user_text_cannot_control_a_terminal_or_forge_a_record(capsys):
    for _ in range(2):
        configure_logging(Settings())
    logger.info("\x1b[2Jone\ntwo", extra={"workflow_id": "a\rb"})
    first, second = capsys.readouterr().err.splitlines()
    assert first.endswith(r"INFO shop: \x1b[2Jone")
    assert second == r"  two [workflow_id='a\rb']"


@pytest.mark.parametrize("setting", ["log_format", "log_level"])
def test_the_error_names_an_invalid_setting(setting):
    with pytest.raises(SettingsError, match=f"PERDURE_{setting.upper()}.*'loud'"):
        configure_logging(Settings(**{setting: "loud"}))
