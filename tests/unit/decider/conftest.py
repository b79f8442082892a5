import pytest

from tests.unit.decider.history_builder import HistoryBuilder


@pytest.fixture
def start_run():
    """Creates a `HistoryBuilder`. Its run is evicted after the test, as a decider would do."""
    runs = []

    def start(workflow, *args, **options):
        runs.append(HistoryBuilder(workflow, *args, **options))
        return runs[-1]

    yield start
    for run in runs:
        run.cached_replay.close()
