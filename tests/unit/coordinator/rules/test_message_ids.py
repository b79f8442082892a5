from perdure.shared.protocol import keys
from perdure.shared.protocol.decisions import AcceptUpdate, CompleteUpdate
from perdure.shared.protocol.messages import DecisionTaskResult
from perdure.shared.protocol.requests import (
    MESSAGE_ID_LIFETIME_TICKS,
    AwaitUpdate,
    DeleteRun,
    Reply,
    Signal,
    Terminate,
    Update,
)
from perdure.shared.protocol.value_types import MessageId
from tests.unit.coordinator.rules.builder import StateBuilder, build_start, start_idle_run

MESSAGE_ID, RECORD_ID = MessageId("m", "digest"), keys.build_message_record_id("m")
FIRST, SECOND = (Update(f"retained-{n}", "w", "add", message_id=MESSAGE_ID) for n in (1, 2))


def test_a_late_copy_of_a_duplicate_has_no_effect_after_the_id_expires():
    builder = start_idle_run()
    first, second = (Signal(id_, "w", "add", message_id=MESSAGE_ID) for id_ in "ab")
    assert builder.apply(first, second).event_types.count("WorkflowExecutionSignaled") == 1
    builder.state.delete_saved_reply(RECORD_ID)
    effects = builder.apply(second)
    assert (effects.events, effects.reply.original_request_id) == ([], "a")


def test_a_concurrent_duplicate_is_not_dispatched_and_can_await_the_original():
    builder = start_idle_run()
    builder.apply(FIRST, SECOND)
    reply = builder.apply_decisions(AcceptUpdate(FIRST.request_id, "add")).reply
    assert (reply.request_id, reply.original_request_id) == (SECOND.request_id, FIRST.request_id)
    builder.apply(AwaitUpdate("await", "w", FIRST.request_id), Signal("s", "w", "go"))
    effects = builder.apply_decisions(CompleteUpdate(FIRST.request_id, "2"))
    results = {m.request_id: m.outcome.result for m in effects.messages if type(m) is Reply}
    assert results == {FIRST.request_id: "2", "await": "2"}


def test_the_update_of_a_start_is_in_the_commit_of_the_start():
    builder = StateBuilder()
    builder.apply(build_start(update=FIRST, message_id=MESSAGE_ID))
    builder.reload_state()
    assert builder.dispatch_decision_task().updates == (FIRST,)


def test_deleting_a_workflow_ends_the_retention_of_its_ids():
    builder = start_idle_run()
    builder.apply(Signal("a", "w", "add", message_id=MESSAGE_ID), Terminate("t", "w"))
    assert builder.state.get_saved_reply(RECORD_ID).saved_tick == MESSAGE_ID_LIFETIME_TICKS
    builder.apply(DeleteRun("d", "w"))
    assert builder.state.get_saved_reply(RECORD_ID).saved_tick == 0


def test_an_update_that_a_reload_dropped_is_not_accepted_without_its_message_id():
    builder = start_idle_run()
    builder.apply(FIRST)
    task_token = builder.dispatch_decision_task().task_token
    builder.reload_state()
    result = DecisionTaskResult(task_token, [AcceptUpdate(FIRST.request_id, "add")])
    assert builder.apply(result).events == []
    builder.apply(FIRST)
    builder.apply_decisions(*result.decisions)
    assert builder.apply(SECOND).reply.original_request_id == FIRST.request_id
