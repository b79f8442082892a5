from perdure.coordinator.rules import input_handlers
from perdure.coordinator.rules.deletion import handle_delete, handle_index
from perdure.shared.protocol import keys
from perdure.shared.protocol.requests import DeleteRun, ErrorCode, IndexRun, Reply, Terminate
from tests.unit.coordinator.rules.builder import StateBuilder, build_start, start_run

TERMINATE, RERUN = Terminate("terminate", "w"), build_start("rerun", if_exists="rerun")


def delete_run(builder, past_run=None):
    request = DeleteRun("delete", "w", past_run and past_run.run_id)
    builder.context.past_runs["delete"] = past_run
    return handle_delete(builder.state, "client", request).error_code


def test_deleting_the_only_run_leaves_only_expiring_deduplication_records():
    builder = start_run()
    builder.apply(TERMINATE)
    run = builder.state.run
    builder.state.changes.saved_replies["old"] = Reply("old")  # as release 0.1.0 stored it
    assert delete_run(builder) is None
    commit = builder.commit().commit
    assert commit.drops == [(f"history:w:{run.run_id}", run.last_event_id)]
    expiring_ids = {keys.decode_expiry_entry(entry)[1] for _, entry in commit.index_adds}
    assert expiring_ids == {"start", "delete", "old"}
    assert set(dict(commit.index_removes)) == {
        "runs",
        "runs:id",
        "runs:status:terminated",
        "runs:type:order",
    }


def test_a_missing_or_open_run_is_not_deleted():
    assert delete_run(StateBuilder()) is ErrorCode.NOT_FOUND
    assert delete_run(start_run()) is ErrorCode.OPEN


def test_a_run_is_not_deleted_before_its_close_is_committed_and_its_items_are_gone():
    builder = start_run()
    input_handlers.apply_input(builder.state, "client", TERMINATE)
    assert delete_run(builder) is ErrorCode.OPEN

    builder = start_run()
    builder.dispatch_activity(builder.schedule_activity())
    builder.apply(TERMINATE)
    assert delete_run(builder) is ErrorCode.OPEN


def test_a_past_run_is_deleted_once_and_only_after_the_next_run_is_committed():
    builder = start_run()
    builder.apply(TERMINATE)
    past_run = builder.state.run
    input_handlers.apply_input(builder.state, "client", RERUN)
    assert delete_run(builder, past_run) is ErrorCode.OPEN
    builder.commit()
    assert [delete_run(builder, past_run) for _ in range(2)] == [None, ErrorCode.NOT_FOUND]
    assert builder.commit().commit.removes == [("past:w", past_run.run_id)]
    assert (builder.state.is_open, builder.state.header.past_run_count) == (True, 0)


def test_a_run_that_the_same_batch_deletes_is_not_indexed_again():
    builder = start_run()
    builder.apply(TERMINATE)
    past_run = builder.state.run
    builder.apply(RERUN)
    builder.context.past_runs["index"] = past_run
    assert delete_run(builder, past_run) is None
    handle_index(builder.state, "client", IndexRun("index", "w", past_run.run_id))
    assert "runs:id" not in dict(builder.commit().commit.index_adds)
