import sys

import pytest

from perdure import SettingsError
from perdure.shared import hooks
from perdure.telemetry.setup import configure_tracing


def test_the_error_names_the_missing_extra(monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "console")
    monkeypatch.delitem(sys.modules, "perdure.telemetry.exporters", raising=False)
    monkeypatch.setitem(sys.modules, "opentelemetry", None)
    with pytest.raises(SettingsError, match=r"pip install 'perdure\[telemetry\]'"):
        configure_tracing("worker")
    assert not hooks.observers
