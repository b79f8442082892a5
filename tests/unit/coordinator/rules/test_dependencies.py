from perdure.coordinator.internal_messages import LoadWorkflow
from perdure.shared.protocol.decisions import StartChildWorkflowExecution
from perdure.shared.protocol.messages import OutboxBatch
from perdure.shared.protocol.requests import ErrorCode, SubscribeToCompletion, Terminate
from perdure.shared.protocol.value_types import LimitPolicy, ParentRef, RunSpec, Status
from tests.unit.coordinator.rules.builder import StateBuilder, build_start, start_run

CHECK, PARENT = LoadWorkflow("w", check_dependencies=True), ParentRef("parent", "run", 5)


def subscribe(builder):
    request = SubscribeToCompletion("check", "w", PARENT, "start")
    [ack] = builder.apply(OutboxBatch("parent", "w", [request])).messages
    return ack.replies[0]


def test_a_check_subscribes_to_the_run_that_the_parent_started():
    builder = start_run()
    [start] = builder.apply_decisions(StartChildWorkflowExecution("c", RunSpec("child"))).requests
    [request] = builder.apply(CHECK).requests
    assert (request.subscriber_ref, request.start_request_id) == (start.parent, start.request_id)


def test_a_check_requests_the_same_permit_again():
    builder = start_run()
    task = builder.schedule_activity(limit=LimitPolicy("key", 1))
    [request] = builder.apply(CHECK).requests
    assert request.permit_id == task.permit_id


def test_another_run_with_the_childs_id_is_not_the_child():
    builder = StateBuilder()
    builder.apply(build_start("unrelated"))
    assert subscribe(builder).error_code is ErrorCode.NOT_FOUND


def test_a_check_gets_the_outcome_of_a_replaced_child_whose_notification_is_pending():
    builder = StateBuilder()
    builder.apply(build_start(parent=PARENT), Terminate("terminate", "w"))
    builder.apply(build_start("rerun", if_exists="rerun"))
    assert subscribe(builder).outcome.status is Status.TERMINATED
