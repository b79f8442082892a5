"""Concurrent steps that a replay takes in another order, as code that iterates over a set does."""

import asyncio
import dataclasses
import json
from datetime import UTC, datetime, timedelta
from itertools import permutations

import pytest

from perdure import activity, workflow
from perdure.shared.protocol import events as e
from perdure.shared.protocol.value_types import RunRef
from tests.unit.decider.asyncio_stress import step
from tests.unit.decider.history_builder import expect_task_failure

USERS = ("ada", "bob", "cy")
OTHER_ORDERS = list(permutations(USERS))[1:]


@pytest.fixture(params=["first", "second"], ids=["same build", "other build"])
def build(request):
    return request.param


@pytest.fixture
def start_fan_out(start_run):
    """Starts a run that calls `branch` for each user. `run.restart` changes their order."""

    def start(branch, **options):
        users = list(USERS)
        get_users = users.copy  # As with a set, no variable of the workflow has the order.

        @workflow.define
        async def fan_out():
            results = await asyncio.gather(*map(branch, get_users()))
            return dict(zip(get_users(), results, strict=True))

        def restart(order, build):
            users[:] = order
            return run.deploy_code(fan_out, build)

        run = start_run(fan_out, **options)
        run.restart = restart
        run.decide()
        return run

    return start


@pytest.mark.parametrize("order", OTHER_ORDERS)
def test_each_activity_gets_its_own_result(start_fan_out, order, build):
    run = start_fan_out(step)
    run.complete_activity(1, "ADA").decide()
    run.restart(order, build).complete_activity(3, "CY").complete_activity(2, "BOB").decide()
    assert run.result == {"ada": "ADA", "bob": "BOB", "cy": "CY"}


@pytest.mark.parametrize("order", OTHER_ORDERS)
def test_calls_with_equal_arguments_stay_with_their_tasks(start_fan_out, order, build):
    async def allocate_seat(user):
        [seat] = await asyncio.gather(step("allocate"))  # in a task that has no argument
        return seat

    run = start_fan_out(allocate_seat).restart(order, build)
    for activity_id in (1, 2, 3):
        run.complete_activity(activity_id, f"A{activity_id}")
    run.decide()
    assert run.result == {"ada": "A1", "bob": "A2", "cy": "A3"}


def test_calls_that_differ_only_in_their_queue_are_not_swapped(start_fan_out, build):
    run = start_fan_out(lambda user: step.with_options(queue=user)("ping"))
    run.restart(USERS[::-1], build)
    run.complete_activity(1, "ada").complete_activity(2, "bob").complete_activity(3, "cy").decide()
    assert run.result == {user: user for user in USERS}


def test_an_argument_can_gain_a_field_while_the_order_changes(start_run):
    def build_workflow(users, *extra):
        order = dataclasses.make_dataclass("Order", [("user", str), *extra])

        @activity.define
        async def ship(order: order) -> str: ...

        @workflow.define
        async def ship_all():
            return await asyncio.gather(*(ship(order(user)) for user in users))

        return ship_all

    run = start_run(build_workflow(["ada", "bob"]))
    run.decide()
    run.deploy_code(build_workflow(["bob", "ada"], ("note", str, "")))
    run.complete_activity(1, "ADA").complete_activity(2, "BOB").decide()
    assert run.result == ["BOB", "ADA"]


def test_a_changed_argument_in_a_reordered_batch_is_reported_with_its_line(start_fan_out, build):
    async def greet(user):
        return await step(user)

    run = start_fan_out(greet).restart(["cy", "ada", "eve"], build)
    failure = expect_task_failure(run.decide)
    assert 'with ["bob"], got activity step (id 2) with ["eve"]' in failure.message
    assert "return await step(user)" in failure.traceback


@dataclasses.dataclass(frozen=True, slots=True)
class Trial:
    user: str


def build_expiry(seconds_by_user, identity):
    """`identity` is what tells the timer's task which user it waits for."""

    async def expire_by_name(user):
        await asyncio.sleep(seconds_by_user[user])
        await step(user)

    async def expire_by_object(trial):
        await asyncio.sleep(seconds_by_user[trial.user])
        await step(trial.user)

    async def expire_by_index(index):
        await asyncio.sleep(seconds_by_user[USERS[index]])
        await step(USERS[index])

    return {
        "name": expire_by_name,
        "object": lambda user: expire_by_object(Trial(user)),
        "index": lambda user: expire_by_index(USERS.index(user)),
    }[identity]


@pytest.mark.parametrize("order", OTHER_ORDERS)
@pytest.mark.parametrize("identity", ["name", "object", "index"])
def test_each_timer_wakes_its_own_task(start_fan_out, identity, order, build):
    run = start_fan_out(build_expiry({"ada": 6, "bob": 60, "cy": 60}, identity))
    run.restart(order, build).fire_timer(1).decide()
    assert run.list_activity_inputs() == [["ada"]]


def test_timers_of_release_0_1_0_are_paired_by_duration(start_fan_out):
    run = start_fan_out(build_expiry({"ada": 6, "bob": 60, "cy": 60}, "index"), build="")
    run.restart(USERS[::-1], "new").fire_timer(1).decide()
    assert run.list_activity_inputs() == [["ada"]]


@pytest.mark.parametrize("order", list(permutations(USERS)))
@pytest.mark.parametrize("identity", ["name", "object"])
def test_identified_timers_can_change_their_durations_and_order(start_fan_out, identity, order):
    seconds_by_user = {"ada": 5, "bob": 10, "cy": 20}
    run = start_fan_out(build_expiry(seconds_by_user, identity))
    seconds_by_user.update(ada=20, bob=5, cy=1)
    run.restart(order, "second").fire_timer(1).decide()
    assert run.list_activity_inputs() == [["ada"]]


def test_the_loop_variable_of_a_fan_out_does_not_prevent_a_changed_duration(start_run):
    users, seconds_by_user = list(USERS), {"ada": 5, "bob": 10, "cy": 20}

    @workflow.define
    async def expire_trials():
        async with asyncio.TaskGroup() as group:
            for user in users:
                group.create_task(build_expiry(seconds_by_user, "name")(user))

    run = start_run(expire_trials)
    run.decide()
    users.reverse()
    seconds_by_user.update(ada=40)
    run.deploy_code(expire_trials, "second").fire_timer(1).decide()
    assert run.list_activity_inputs() == [["ada"]]


def test_unidentified_timers_can_change_one_common_duration(start_fan_out):
    seconds_by_user = dict.fromkeys(USERS, 5)
    run = start_fan_out(build_expiry(seconds_by_user, "index"))
    seconds_by_user.update(dict.fromkeys(USERS, 7))
    run.restart(USERS[::-1], "second").fire_timer(1).fire_timer(2).fire_timer(3).decide()
    assert sorted(run.list_activity_inputs()) == [["ada"], ["bob"], ["cy"]]


@pytest.mark.parametrize("durations", [(15, 30, 60), (12, 6, 20), (20, 5, 20), (7, 7, 7)])
def test_unidentified_timers_cannot_change_different_durations(start_fan_out, durations):
    seconds_by_user = {"ada": 5, "bob": 10, "cy": 20}
    run = start_fan_out(build_expiry(seconds_by_user, "index"))
    seconds_by_user.update(zip(USERS, durations, strict=True))
    failure = expect_task_failure(run.restart(["bob", "ada", "cy"], "second").fire_timer(1).decide)
    assert "cannot be told apart" in failure.message
    assert "asyncio.sleep(seconds_by_user[USERS[index]])" in failure.traceback


def test_timers_of_different_functions_can_change_their_durations_and_order(start_fan_out):
    seconds = [5, 100]

    async def remind():
        await asyncio.sleep(seconds[0])
        await step("remind")

    async def expire():
        await asyncio.sleep(seconds[1])
        await step("expire")

    run = start_fan_out(lambda user: {"ada": remind, "bob": expire}.get(user, lambda: step(""))())
    seconds[:] = 6, 200
    run.restart(USERS[::-1], "second").fire_timer(1).decide()
    assert run.list_activity_inputs() == [["remind"]]


def test_the_timeouts_of_calls_can_change_their_durations_and_order(start_fan_out):
    seconds_by_user = {"ada": 5, "bob": 10, "cy": 20}
    run = start_fan_out(lambda user: asyncio.wait_for(step(user), seconds_by_user[user]))
    seconds_by_user.update(ada=40, bob=30, cy=6)
    run.restart(USERS[::-1], "second").fire_timer(1)
    assert run.decide() == ["a cancel of activity id 1"]


def test_nested_timeouts_can_change_their_durations(start_run):
    seconds = [100, 50, 5]

    @workflow.define
    class Order:
        status = "new"

        async def run(self):
            self.status = "unpaid"
            deadline = workflow.now() + timedelta(seconds=seconds[2])
            async with asyncio.timeout(seconds[0]):
                await asyncio.wait_for(self.sleep_until(deadline), seconds[1])
            return self.status

        async def sleep_until(self, deadline):
            await asyncio.sleep((deadline - workflow.now()).total_seconds())

        @workflow.update
        def pay(self):
            self.status = "paid"

    run = start_run(Order)
    run.decide(("u", "pay"))
    seconds[:] = 30, 200, 7
    run.deploy_code(Order, "second").fire_timer(3).decide()
    assert run.result == "paid"


def test_tasks_that_share_a_set_are_paired_by_duration(start_run, build):
    users, seconds_by_user = list(USERS), {"ada": 5, "bob": 10, "cy": 20}

    @workflow.define
    async def expire_trials():
        remaining = list(users)

        async def expire_next(name):
            user = remaining.pop(0)
            await asyncio.sleep(seconds_by_user[user])
            await step(user)

        await asyncio.gather(*(expire_next(f"worker {index}") for index in range(3)))

    run = start_run(expire_trials)
    run.decide()
    users.reverse()
    run.deploy_code(expire_trials, build).fire_timer(1).decide()
    assert run.list_activity_inputs() == [["ada"]]


SECONDS_BY_USER = {"ada": 5, "bob": 10, "cy": 20}
START_TIME = datetime(2030, 1, 1, tzinfo=UTC)


async def sleep_in_loop(get_users):
    for user in get_users():
        await asyncio.sleep(SECONDS_BY_USER[user])


async def sleep_in_subtask(get_users):
    for trial in map(Trial, get_users()):
        await asyncio.gather(asyncio.sleep(SECONDS_BY_USER[trial.user]))


async def sleep_by_index(get_users):
    users = list(get_users())
    for index in range(len(users)):
        await workflow.wait_until(bool, timeout=SECONDS_BY_USER[users[index]])


async def sleep_until_time(get_users):
    for due in (START_TIME + timedelta(SECONDS_BY_USER[user]) for user in get_users()):
        await asyncio.sleep((due - workflow.now()).total_seconds())


async def call_on_queue(get_users):
    for user in get_users():
        await step.with_options(queue=user)("restart")


async def run_child_on_queue(get_users):
    for user in get_users():
        await workflow.run_child("restart", queue=user)


@pytest.mark.parametrize(
    "loop",
    [
        sleep_in_loop,
        sleep_in_subtask,
        sleep_by_index,
        sleep_until_time,
        call_on_queue,
        run_child_on_queue,
    ],
)
def test_a_reordered_loop_is_not_taken_for_a_changed_duration_or_queue(start_run, loop):
    users = list(USERS)

    @workflow.define
    async def visit_users():
        await loop(lambda: users)

    run = start_run(visit_users)
    run.decide()
    users.reverse()
    failure = expect_task_failure(run.deploy_code(visit_users, "second").decide)
    assert "its task's variables differ too" in failure.message


def test_a_loop_can_change_its_durations_and_queues_and_gain_variables(start_run):
    @workflow.define
    async def before():
        for user in USERS:
            await asyncio.gather(asyncio.sleep(5), step.with_options(queue=user)("restart"))

    @workflow.define(name="before")
    async def after():
        for user in USERS:
            queue = f"new-{user}"
            await asyncio.gather(asyncio.sleep(9), step.with_options(queue=queue)("restart"))

    run = start_run(before)
    run.decide()
    run.deploy_code(after).fire_timer(1).complete_activity(1, "")
    assert run.decide() == ["timer 2", "activity step (id 2)"]


def test_a_variable_that_cannot_be_read_does_not_prevent_a_timer(start_fan_out):
    class UnboundProxy:
        __slots__ = ("target",)

        def __getattr__(self, name):
            raise RuntimeError("unbound")

    async def sleep_with_proxy(user):
        _proxy = UnboundProxy()
        await asyncio.sleep(5)

    assert len(start_fan_out(sleep_with_proxy).timers) == 3


def test_calls_cannot_change_both_their_order_and_their_only_difference(start_fan_out):
    prefixes = ["old"]
    run = start_fan_out(lambda user: step.with_options(queue=f"{prefixes[0]}-{user}")("ping"))
    prefixes[0] = "new"
    failure = expect_task_failure(run.restart(USERS[::-1], "second").decide)
    assert "(id 1) with queue 'old-ada', got queue 'new-cy'" in failure.message


def test_a_cancelled_timeout_stays_with_its_condition(start_run, build):
    users = list(USERS)

    @workflow.define
    class Approvals:
        approved = ()

        async def run(self):
            await asyncio.gather(*map(self.wait_for_user, users))

        async def wait_for_user(self, user):
            await workflow.wait_until(lambda: user in self.approved, timeout=60)

        @workflow.signal
        def approve_user(self, user):
            self.approved += (user,)

    run = start_run(Approvals)
    run.decide()
    assert run.send_signal("approve_user", "ada").decide() == ["a cancel of timer 1"]
    users.reverse()
    run.deploy_code(Approvals, build).send_signal("approve_user", "cy")
    assert run.decide() == ["a cancel of timer 3"]


def test_a_cancel_in_the_same_batch_follows_its_step(start_fan_out, build):
    async def start_and_cancel(user):
        task = asyncio.create_task(step(user))
        await asyncio.sleep(0)
        if user == "ada":
            task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    run = start_fan_out(start_and_cancel).restart(USERS[::-1], build)
    run.confirm_cancel(1).complete_activity(2, "").complete_activity(3, "").decide()
    assert run.result == {"ada": True, "bob": False, "cy": False}


def test_a_child_keeps_its_default_id(start_fan_out, build):
    async def start_child(user):
        return (await workflow.start_child("welcome", user)).id

    run = start_fan_out(start_child).restart(USERS[::-1], build)
    starts = [
        event for event in run.events if type(event) is e.StartChildWorkflowExecutionInitiated
    ]
    for start in starts:
        run.add_event(e.ChildWorkflowExecutionStarted, start.id, RunRef(start.workflow_id, "run"))
    run.decide()
    assert run.result == {json.loads(start.input)[0]: start.workflow_id for start in starts}


def test_signals_to_different_workflows_can_change_their_order(start_fan_out, build):
    run = start_fan_out(lambda user: workflow.handle(user).signal("greet"))
    assert run.restart(USERS[::-1], build).decide() == []


async def set_tag(user):
    workflow.set_tags(user)
    await step("wait")


def test_signals_to_one_workflow_must_keep_their_order(start_fan_out, build):
    run = start_fan_out(lambda user: workflow.handle("collector").signal("add", user))
    failure = expect_task_failure(run.restart(USERS[::-1], build).decide)
    assert 'with ["ada"], got a signal to workflow collector with ["cy"]' in failure.message


def test_changes_of_tags_must_keep_their_order(start_fan_out):
    failure = expect_task_failure(start_fan_out(set_tag).restart(USERS[::-1], "first").decide)
    assert "tags=('ada',), got a change of tags with tags=('cy',)" in failure.message


def test_sequential_steps_must_keep_their_order(start_run, build):
    users = list(USERS)

    @workflow.define
    async def greet_in_turn():
        for user in users:
            await step(user)

    run = start_run(greet_in_turn)
    run.decide()
    run.complete_activity(1, "").decide()
    users[:2] = "bob", "ada"
    assert "event 5" in expect_task_failure(run.deploy_code(greet_in_turn, build).decide).message


def test_steps_are_matched_separately_around_an_update(start_run, build):
    users = list(USERS)

    @workflow.define
    class Greeter:
        async def run(self):
            await asyncio.gather(*map(step, users))

        @workflow.update
        async def greet_users(self):
            return dict(zip(users, await asyncio.gather(*map(step, users)), strict=True))

    run = start_run(Greeter)
    run.decide(("u", "greet_users"))
    users.reverse()
    run.deploy_code(Greeter, build)
    run.complete_activity(4, "ada").complete_activity(5, "bob").complete_activity(6, "cy").decide()
    assert json.loads(run.decisions[0].result) == {user: user for user in USERS}
