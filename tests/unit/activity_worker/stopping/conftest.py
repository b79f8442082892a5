import pytest

from perdure.activity_worker.execution import stopper, subprocess_set
from perdure.activity_worker.execution.stopper import StopTimeouts
from tests.unit.activity_worker.stopping.support import NEVER_S


@pytest.fixture(autouse=True)
def set_timeouts(monkeypatch):
    def set_timeouts(grace_s=0.01, sleep_s=NEVER_S, blocked_s=NEVER_S, cleanup_s=NEVER_S):
        timeouts = StopTimeouts(grace_s, sleep_s, blocked_s, cleanup_s)
        for reason in ("requested", "timeout"):
            monkeypatch.setitem(stopper.TIMEOUTS, reason, timeouts)

    monkeypatch.setattr(stopper, "POLL_INTERVAL_S", 0.01)
    monkeypatch.setattr(subprocess_set, "SIGKILL_DELAY_S", 0.05)
    set_timeouts()
    return set_timeouts
