"""A return or continue-as-new while signal and update handlers are running."""

import asyncio
import json

import pytest

from perdure import Failure, workflow
from perdure.shared.protocol.events import WorkflowExecutionForked
from perdure.shared.protocol.value_types import RunRef
from tests.unit.decider.asyncio_stress import step
from tests.unit.decider.history_builder import expect_task_failure, replay_history

RETURN, CONTINUE = "the workflow's return", "continue-as-new"
CANCEL, FAILURE = "the workflow's cancellation", "the workflow's failure"


class Account:
    balance = 0
    is_approved = False

    def __init__(self):
        self.log = []
        self.lock = asyncio.Lock()
        self.ending = asyncio.Event()

    @workflow.signal
    def end_run(self):
        self.ending.set()

    @workflow.signal
    def approve_transfer(self):
        self.is_approved = True

    @workflow.signal
    async def transfer_money(self):
        async with self.lock, workflow.Saga() as saga:
            saga.compensate(step, "refund")
            await step("debit")
            await step("credit")
        self.balance += 1
        self.log.append("transferred")

    @workflow.signal
    async def wait_for_approval(self):
        await workflow.wait_until(lambda: self.is_approved)

    @workflow.signal
    def roll_over(self):
        workflow.continue_as_new(self.balance)

    @workflow.update
    async def fetch_rate(self):
        return await step("rate")


@workflow.define
class Returning(Account):
    async def run(self, _opening=0):
        await self.ending.wait()
        return self.log


@workflow.define
class Continuing(Account):
    async def run(self, _opening=0):
        await self.ending.wait()
        workflow.continue_as_new(self.balance)


def end_during_transfer(start_run, definition, signal="end_run", **options):
    run = start_run(definition, **options)
    run.send_signal("transfer_money").decide()
    return run.send_signal(signal)


def finish_transfer(run):
    assert run.complete_activity(1, "").decide() == ["activity step (id 2)"]
    return run.complete_activity(2, "").decide()


def list_awaited_handlers(run):
    return run.cached_replay.execution.main.list_awaited_handlers()


def test_a_return_waits_for_a_signal_handler_and_includes_its_changes(start_run):
    run = end_during_transfer(start_run, Returning)
    assert list_awaited_handlers(run) == ()
    assert run.decide() == []
    assert list_awaited_handlers(run) == ("signal transfer_money",)
    assert run.run_query("__stack__")[0]["waiting_for"] == "handlers to finish"
    assert finish_transfer(run) == [RETURN]
    assert run.result == ["transferred"]


@pytest.mark.parametrize(("definition", "close"), [(Returning, RETURN), (Continuing, CONTINUE)])
def test_an_update_is_completed_before_the_run_ends(start_run, definition, close):
    run = start_run(definition)
    run.decide(("u", "fetch_rate"))
    assert run.send_signal("end_run").decide() == []
    assert run.complete_activity(1, "7").decide() == ["the result of update u", close]


def test_a_handler_sent_with_the_start_finishes_although_run_never_suspends(start_run):
    @workflow.define
    class Immediate(Account):
        async def run(self):
            return self.log

    run = start_run(Immediate).send_signal("transfer_money")
    assert run.decide() == ["activity step (id 1)"]
    assert finish_transfer(run) == [RETURN]


@pytest.mark.parametrize(
    ("definition", "signal"), [(Continuing, "end_run"), (Returning, "roll_over")]
)
def test_continue_as_new_waits_and_reads_an_attribute_again(start_run, definition, signal):
    run = end_during_transfer(start_run, definition, signal)
    assert run.decide() == []
    assert list_awaited_handlers(run) == ("signal transfer_money",)
    assert finish_transfer(run) == [CONTINUE]
    assert run.decisions[0].input == "[1]"
    replay_history(definition, run.events, build=run.build).close()


def test_a_handlers_continue_as_new_takes_precedence_over_a_later_return(start_run):
    run = end_during_transfer(start_run, Returning, "roll_over").send_signal("end_run")
    assert run.decide() == []
    assert finish_transfer(run) == [CONTINUE]


@workflow.define
class WithArguments(Account):
    limit = 5

    async def run(self, form: str, generation: int = 0):
        await self.ending.wait()
        copy, alias = self.balance, self.log
        match form:
            case "unrelated":
                workflow.continue_as_new(str(self.limit * 2), generation + 1)
            case "expression":
                workflow.continue_as_new("", self.balance * 2)
            case "copy":
                workflow.continue_as_new("", copy)
            case "method":
                workflow.continue_as_new("", self.get_balance())
            case "starred":
                workflow.continue_as_new(*["", len(alias)])

    def get_balance(self):
        return self.balance


def run_with_arguments(start_run, form):
    run = start_run(WithArguments, form).send_signal("transfer_money").send_signal("end_run")
    run.decide()
    return run


def test_a_change_that_no_argument_depends_on_is_allowed(start_run):
    run = run_with_arguments(start_run, "unrelated")
    assert finish_transfer(run) == [CONTINUE]
    assert json.loads(run.decisions[0].input) == ["10", 1]


@pytest.mark.parametrize("form", ["expression", "copy", "method", "starred"])
def test_a_stale_argument_makes_the_run_stuck_until_the_advice_is_followed(start_run, form):
    @workflow.define
    class Fixed(Account):
        async def run(self, form: str, generation: int = 0):
            await self.ending.wait()
            await workflow.handlers_finished()
            workflow.continue_as_new("", self.balance * 2)

    run = run_with_arguments(start_run, form)
    failure = expect_task_failure(lambda: finish_transfer(run))
    assert "changed while continue_as_new waited" in failure.message
    assert "workflow.continue_as_new(" in failure.traceback
    assert run.deploy_code(Fixed).decide() == [CONTINUE]
    assert json.loads(run.decisions[0].input) == ["", 2]


@pytest.mark.parametrize(("definition", "close"), [(Returning, RETURN), (Continuing, CONTINUE)])
def test_a_later_signal_can_release_the_awaited_handler(start_run, definition, close):
    run = start_run(definition).send_signal("wait_for_approval").send_signal("end_run")
    assert run.decide() == []
    assert list_awaited_handlers(run) == ("signal wait_for_approval",)
    assert run.send_signal("approve_transfer").decide() == [close]


ENDINGS = [(Returning, "end_run"), (Continuing, "end_run"), (Returning, "roll_over")]


@pytest.mark.parametrize(("definition", "signal"), ENDINGS)
def test_a_cancel_ends_the_wait_and_compensates_the_handlers_saga(start_run, definition, signal):
    run = end_during_transfer(start_run, definition, signal).send_signal("wait_for_approval")
    run.decide()
    assert run.request_cancel().decide() == ["a cancel of activity id 1"]
    run.confirm_cancel(1).decide()
    assert run.list_activity_inputs() == [["refund"]]
    assert run.complete_activity(2, "").decide() == [CANCEL]


def test_a_run_that_returns_after_a_cancel_does_not_wait(start_run):
    @workflow.define
    class Graceful(Account):
        async def run(self):
            try:
                await self.ending.wait()
            except asyncio.CancelledError:
                return "stopped"

    run = start_run(Graceful).send_signal("wait_for_approval")
    run.decide()
    assert run.request_cancel().decide() == [RETURN]


@pytest.mark.parametrize(("definition", "signal"), ENDINGS)
def test_an_awaited_handler_that_fails_compensates_and_fails_the_run(start_run, definition, signal):
    run = end_during_transfer(start_run, definition, signal)
    run.decide()
    run.fail_activity(1, Failure("declined")).decide()
    assert run.list_activity_inputs() == [["refund"]]
    assert run.complete_activity(2, "").decide() == [FAILURE]


def test_a_fork_keeps_waiting(start_run):
    run = end_during_transfer(start_run, Returning)
    run.decide()
    run.add_event(WorkflowExecutionForked, RunRef("w", "r" * 16), "fork", "f" * 16)
    assert run.deploy_code(Returning).decide() == []
    assert finish_transfer(run) == [RETURN]


def test_a_run_that_release_0_1_0_began_keeps_its_rules(start_run):
    returning = end_during_transfer(start_run, Returning, build="")
    assert returning.deploy_code(Returning, "new").decide() == [RETURN]
    continuing = end_during_transfer(start_run, Continuing, build="")
    failure = expect_task_failure(continuing.deploy_code(Continuing, "new").decide)
    assert "would interrupt the handler of signal transfer_money" in failure.message


def test_a_run_that_release_0_1_0_closed_still_replays(start_run):
    run = end_during_transfer(start_run, Returning)
    assert run.deploy_code(Returning, "").decide() == [RETURN]
    replay = replay_history(Returning, run.events)
    assert replay.has_ended()
    replay.close()
