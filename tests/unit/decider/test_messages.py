import asyncio
import collections

import pytest

from perdure import Failure, workflow
from perdure.shared.protocol.requests import Update
from tests.unit.decider.asyncio_stress import step

RETURN = "the workflow's return"


@workflow.define
class Reservations:
    def __init__(self):
        self.log = []
        self.capacity = 1
        self.closed = False
        self.counts = collections.defaultdict(int)
        self.lock = asyncio.Lock()
        self.event = asyncio.Event()

    async def run(self):
        self.log.append(await step("open"))
        await workflow.wait_until(lambda: self.closed)
        await workflow.handlers_finished()
        return [*self.log, *self.counts]

    @workflow.signal
    def append(self, word: str):
        self.log.append(word)

    @workflow.signal
    async def append_after_step(self, word: str):
        async with self.lock:
            self.log.append(await step(word))

    @workflow.signal
    def close(self):
        self.closed = True

    @workflow.update
    async def reserve(self, name: str) -> str:
        self.capacity -= 1
        self.log.append(name)
        return await step(name)

    @reserve.validator
    def _check_capacity(self, name: str):
        if name.startswith("counted") and self.counts[name]:
            return
        if not self.capacity or name.endswith("rejected"):
            raise Failure("no capacity")

    @workflow.query
    def run_action(self, action: str = "read"):
        actions = {
            "read": lambda: self.log,
            "pop": self.log.pop,
            "assign": lambda: setattr(self, "closed", True),
            "set event": self.event.set,
            "start task": lambda: asyncio.create_task(step("x")),
            "return coroutine": lambda: step("x"),
            "set tags": lambda: workflow.set_tags("x"),
            "draw random": lambda: [workflow.random().random(), str(workflow.uuid())],
        }
        return actions[action]()


@pytest.fixture
def run(start_run):
    builder = start_run(Reservations)
    builder.decide()
    builder.complete_activity(1, "opened").decide()
    return builder


def test_signals_are_handled_in_order_before_the_run_can_end(run):
    run.send_signal("append", "a").send_signal("close").send_signal("append", "b").decide()
    assert run.result == ["opened", "a", "b"]


def test_a_run_can_wait_for_its_handlers(run):
    run.send_signal("append_after_step", "a").send_signal("append_after_step", "b")
    run.send_signal("close").decide()
    run.complete_activity(2, "a").decide()
    run.complete_activity(3, "b").decide()
    assert run.result == ["opened", "a", "b"]


@pytest.mark.parametrize(
    ("signal", "reason"), [(["unknown"], "no signal 'unknown'"), (["append", [1]], "argument word")]
)
def test_an_invalid_signal_is_reported_once_and_the_run_continues(run, signal, reason):
    run.send_signal(*signal).decide()
    [(event_id, actual_reason)] = run.cached_replay.take_rejected_signals()
    assert run.events[event_id - 1].type == "WorkflowExecutionSignaled"
    assert reason in actual_reason
    assert run.deploy_code(Reservations).send_signal("close").decide() == [RETURN]
    assert not run.cached_replay.take_rejected_signals()


def test_an_update_and_a_result_in_one_batch_replay_in_the_same_order(start_run):
    run = start_run(Reservations)
    run.decide()
    run.complete_activity(1, "opened").decide(("u", "reserve", "ann"))
    run.deploy_code(Reservations).complete_activity(2, "reserved").send_signal("close").decide()
    assert run.result == ["opened", "ann"]


def test_a_validator_sees_the_changes_of_the_previous_update(run):
    decisions = run.decide(("u1", "reserve", "ann"), ("u2", "reserve", "bob"), ("u3", "unknown"))
    assert decisions == ["update reserve (u1)", "activity step (id 2)"]
    assert run.rejected_updates["u2"].message == "no capacity"
    assert "no update 'unknown'" in run.rejected_updates["u3"].message


def test_a_validators_state_changes_are_discarded(run):
    run.decide(("u1", "reserve", "counted and rejected"), ("u2", "reserve", "counted"))
    assert list(run.rejected_updates) == ["u1"]
    run.complete_activity(2, "").send_signal("close").decide()
    assert run.result == ["opened", "counted"]


def test_a_rejection_in_a_speculative_task_leaves_the_run_unchanged(run):
    run.cached_replay.feed_events(run.events)
    updates = [Update("u", "w", "reserve", '["rejected"]')]
    started_id = len(run.events) + 2
    assert run.cached_replay.compute_decisions(started_id, 1, updates, {}, speculative=True) == []
    assert not run.cached_replay.invalidated
    assert run.send_signal("close").decide() == [RETURN]


@pytest.mark.parametrize("action", ["assign", "start task", "return coroutine", "set tags"])
def test_a_query_with_side_effects_is_rejected(run, action):
    assert run.run_query("run_action", action).type == "ReadOnly"
    assert run.send_signal("append", "on").decide() == []


@pytest.mark.parametrize("action", ["pop", "set event", "draw random"])
def test_a_query_cannot_change_the_run(run, action):
    assert run.run_query("run_action", action) == run.run_query("run_action", action)
    assert not run.cached_replay.execution.main.instance.event.is_set()
    run.send_signal("close").decide()
    assert run.result == ["opened"]


def test_a_read_only_query_keeps_the_run_cached(run):
    run.send_signal("append_after_step", "a").send_signal("append_after_step", "b").decide()
    before = run.cached_replay
    assert run.run_query("run_action") == ["opened"]
    assert run.cached_replay is before


def test_the_stack_query_reports_what_each_task_waits_for(run):
    run.send_signal("append_after_step", "a").send_signal("append_after_step", "b").decide()
    stack = run.run_query("__stack__")
    assert [(t["task"], t["waiting_for"], t["frames"][-1]["source"]) for t in stack] == [
        ("run", "a condition", "await workflow.wait_until(lambda: self.closed)"),
        ("signal append_after_step", "activity step (id 2)", "self.log.append(await step(word))"),
        ("signal append_after_step", "a lock", "async with self.lock:"),
    ]


class Account:
    balance = 0

    @workflow.signal
    def deposit(self, amount: int):
        self.balance += amount

    @workflow.signal
    async def deposit_after_step(self, amount: int):
        await step("clear")
        self.balance += amount

    @workflow.signal
    def roll_over(self):
        workflow.continue_as_new(self.balance)

    @workflow.signal
    def freeze(self):
        raise Failure("frozen")


@pytest.mark.parametrize("waits", [True, False])
def test_a_signal_sent_with_the_start_is_handled(start_run, waits):
    @workflow.define
    class OpenedAccount(Account):
        async def run(self, opening: int):
            if waits:
                self.balance = opening
                await workflow.wait_until(lambda: self.balance > opening)
                return self.balance
            return self.balance + opening

    run = start_run(OpenedAccount, 100)
    run.send_signal("deposit", 5).decide()
    assert run.result == 105


@workflow.define
class ContinuingAccount(Account):
    async def run(self, opening: int):
        self.balance = opening
        async with workflow.Saga() as saga:
            if opening:
                saga.compensate(step, "release")
            await workflow.wait_until(lambda: self.balance >= 10)
        workflow.continue_as_new(0)


def test_signals_after_a_continue_as_new_go_to_the_next_run(start_run):
    run = start_run(ContinuingAccount, 0)
    run.decide()
    run.send_signal("deposit", 1).send_signal("roll_over")
    run.send_signal("deposit", 2).send_signal("deposit", 3)
    assert run.decide() == ["continue-as-new"]
    assert run.decisions[0].input == "[1]"
    assert [signal.input for signal in run.decisions[0].unhandled_signals] == ["[2]", "[3]"]


def test_a_failure_in_a_signal_handler_fails_the_run_after_its_cleanup(start_run):
    run = start_run(ContinuingAccount, 1)
    run.send_signal("freeze").decide()
    assert run.list_activity_inputs() == [["release"]]
    assert run.complete_activity(1, "").decide() == ["the workflow's failure"]
    assert run.decisions[0].failure.message == "frozen"


@workflow.define
class Turnstile:
    coins = 0

    @workflow.signal
    def pay(self):
        self.coins += 1

    async def pass_through(self):
        try:
            await workflow.wait_until(lambda: self.coins, timeout=60)
        except TimeoutError:
            return "timed out"
        self.coins -= 1
        return "entered"

    async def run(self):
        return await asyncio.gather(self.pass_through(), self.pass_through())


def test_one_waiter_is_released_at_a_time_and_a_true_test_overrides_its_timeout(start_run):
    run = start_run(Turnstile)
    run.decide()
    run.fire_timer(1).fire_timer(2).send_signal("pay").decide()
    assert run.result == ["entered", "timed out"]
