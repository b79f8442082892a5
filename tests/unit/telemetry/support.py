import logging

import pytest

from perdure.shared.config.settings import Settings
from perdure.telemetry import diagnostics


@pytest.fixture
def restore_logging():
    root = logging.getLogger()
    handlers, level = root.handlers[:], root.level
    yield
    root.handlers[:] = handlers
    root.setLevel(level)


async def find_problems(**settings):
    results = [result async for result in diagnostics.run_diagnostics(Settings(**settings))]
    return {result.check: result for result in results if result.status != "ok"}
