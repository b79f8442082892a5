from unittest.mock import AsyncMock

import pytest

from perdure import OutcomeUnknown, Unavailable, WorkflowOpen
from perdure.shared.protocol.state import Run
from perdure.shared.protocol.value_types import RunSpec, Status
from perdure.starter.retention import deletion

CLOSED_RUN = Run("order-1", "0a", RunSpec("order"), 0, "request", status=Status.COMPLETED)


@pytest.fixture
def session():
    session = AsyncMock()
    session.run_repository.list_runs.return_value = [CLOSED_RUN]
    session.reader.get_state.return_value = CLOSED_RUN, []
    return session


@pytest.fixture
def delete_run(monkeypatch):
    mock = AsyncMock()
    monkeypatch.setattr(deletion.RunDeleter, "delete", mock)
    monkeypatch.setattr(deletion, "OUTBOX_RETRY_DELAY_S", 0)
    return mock


async def test_a_delete_is_retried_until_the_outbox_is_delivered(session, delete_run):
    delete_run.side_effect = [WorkflowOpen("pending"), WorkflowOpen("pending"), None]
    await deletion.delete_workflow(session, CLOSED_RUN)
    assert delete_run.await_count == 3


async def test_the_retries_of_a_delete_are_bounded(session, delete_run):
    delete_run.side_effect = WorkflowOpen("pending")
    with pytest.raises(WorkflowOpen, match="pending"):
        await deletion.delete_workflow(session, CLOSED_RUN)
    assert delete_run.await_count == 1 + deletion.MAX_OUTBOX_RETRIES


async def test_a_run_with_pending_items_is_rejected_before_any_run_is_deleted(session, delete_run):
    session.reader.get_state.return_value = CLOSED_RUN, ["an outbox entry"]
    with pytest.raises(WorkflowOpen, match="1 pending items"):
        await deletion.delete_workflow(session, CLOSED_RUN)
    delete_run.assert_not_awaited()


async def test_an_outage_after_a_partial_deletion_raises_outcome_unknown(session, monkeypatch):
    monkeypatch.setattr(deletion, "_collect_references", AsyncMock(return_value=([], set())))
    monkeypatch.setattr(deletion, "_remove_from_store", AsyncMock())
    session.run_repository.archive.remove.side_effect = Unavailable("the archive is down")
    with pytest.raises(OutcomeUnknown, match="partly deleted, and then: the archive is down"):
        await deletion.delete_workflow(session, CLOSED_RUN)
