import pytest

from perdure.coordinator.rules import replies
from perdure.shared.protocol.requests import ErrorCode, Pause, Terminate
from tests.unit.coordinator.rules.builder import StateBuilder, start_run

REQUEST = Pause("request", "w")


def test_an_acceptance_is_stored():
    builder = start_run()
    reply = replies.accept_request(builder.state, REQUEST)
    assert builder.state.get_saved_reply("request").run_id == reply.run_id
    assert ("receipts:w", "request") in [put[:2] for put in builder.commit().commit.puts]


def test_an_open_run_with_matching_ids_is_not_rejected():
    state = start_run().state
    assert replies.reject_unless_open(state, REQUEST, state.run.run_id, "start") is None


@pytest.mark.parametrize("ids", [{"run_id": "other"}, {"start_id": "other"}])
def test_a_request_for_another_run_is_rejected_with_its_id(ids):
    reply = replies.reject_unless_open(start_run().state, REQUEST, **ids)
    assert reply.error_code is ErrorCode.NOT_FOUND
    assert reply.failure.message.endswith(" other")


def test_a_missing_workflow_and_a_closed_one_have_different_error_codes():
    reply = replies.reject_unless_open(StateBuilder().state, REQUEST)
    assert (reply.error_code, reply.run_id) == (ErrorCode.NOT_FOUND, None)
    builder = start_run()
    builder.apply(Terminate("terminate", "w"))
    assert replies.reject_unless_open(builder.state, REQUEST).error_code is ErrorCode.CLOSED
