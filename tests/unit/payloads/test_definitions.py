import asyncio
import math
import threading
from datetime import timedelta

import pytest

from perdure import Limit, Retry, activity, workflow
from perdure.shared.definitions import resolve_handler, resolve_workflow
from perdure.shared.protocol.value_types import ActivitySpec, LimitPolicy, RetryPolicy


@activity.define(timeout=1.1, retry=Retry(attempts=5, never=KeyError), idempotent=False)
async def double(number: int) -> int:
    """Doubles `number`."""
    return 2 * number


async def test_activity_is_called_directly_outside_a_workflow():
    @activity.define
    def get_thread():
        return threading.current_thread()

    assert await asyncio.create_task(double(number=2)) == 4
    assert await get_thread() is not threading.current_thread()
    assert double.__doc__ == "Doubles `number`."
    with pytest.raises(RuntimeError, match="only in a workflow"):
        await activity.named("double")(2)


def test_call_options_override_the_definition():
    limit = Limit("bank", rate=5, per=timedelta(minutes=1))
    overridden = double.with_options(priority=5, timeout=None, limit=limit, idempotent=True)
    assert overridden.spec == ActivitySpec(
        "double",
        idempotent=False,
        retry=RetryPolicy(5, never=("builtins.KeyError",)),
        priority=5,
        limit=LimitPolicy("bank", None, 5, 60_000),
    )
    assert (double.spec.timeout_ms, double.spec.priority) == (1100, 0)


def test_default_maximum_does_not_reduce_a_long_initial_interval():
    assert Retry(initial=300).policy.maximum_ms == 300_000


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda: double.with_options(timeuot=1), "'timeuot' is not an option"),
        (lambda: double.with_options(timeout=0), "timeout must be above 0"),
        (lambda: double.with_options(timeout="5s"), "seconds or a timedelta"),
        (lambda: double.with_options(delay=math.nan), "delay must be"),
        (lambda: double.with_options(retry=3), "retry must be a Retry"),
        (lambda: double.with_options(priority=2**31), "priority must be from"),
        (lambda: double.with_options(queue=""), "queue's name"),
        (lambda: activity.define(concurrency=0), "concurrency must be from 1"),
        (lambda: activity.define("name"), "takes a function"),
        (lambda: activity.define(version=1)(print), "version must be a string"),
        (lambda: activity.define(lambda self: None), "is a method"),
        (lambda: activity.define(lambda: (yield)), "generator"),
        (lambda: Retry(attempts=0), "attempts"),
        (lambda: Retry(backoff=0.5), "backoff"),
        (lambda: Retry(never=["KeyError"]), "exception classes"),
        (lambda: Limit("key"), "needs a concurrency, a rate"),
        (lambda: workflow.define(lambda: None), "must be an async def"),
        (lambda: workflow.define(type("Cart", (), {})), "async def run"),
        (lambda: resolve_workflow(double), "is an activity"),
    ],
)
def test_invalid_options_are_rejected(define, message):
    with pytest.raises((TypeError, ValueError), match=message):
        define()


def test_keyword_only_parameter_is_rejected():
    with pytest.raises(TypeError, match="keyword-only parameter 'rush'"):

        @workflow.define
        async def checkout(*, rush: bool = False): ...


class Closable:
    @workflow.signal(name="close-now")
    def close(self): ...


@workflow.define(name="cart")
class Cart(Closable):
    def __init__(self, owner):
        self.items = [owner]

    async def run(self, owner: str): ...

    @workflow.update
    def add(self, item: str) -> int:
        self.items.append(item)
        return len(self.items)

    @add.validator
    def _validate_add(self, item): ...


def test_a_class_lists_its_own_and_inherited_handlers():
    definition = resolve_workflow(Cart)
    assert (definition.name, definition.init_takes_arguments) == ("cart", True)
    assert definition.signals == {"close-now": resolve_handler(Cart.close, "signal")}
    assert definition.updates["add"].validator is Cart._validate_add
    assert Cart("ada").add("pen") == 2
    with pytest.raises(TypeError, match=r"marked @workflow\.update, not @workflow\.query"):
        resolve_handler(Cart.add, "query")
    with pytest.raises(TypeError, match="not a workflow"):
        resolve_workflow(type("Basket", (Cart,), {}))


def test_async_query_or_validator_is_rejected():
    async def async_handler(self): ...

    for decorator in (workflow.query, workflow.update(lambda self: None).validator):
        with pytest.raises(TypeError, match="must be a plain def"):
            decorator(async_handler)


def test_init_with_unrelated_optional_parameters_does_not_get_run_arguments():
    @workflow.define
    class Queue:
        def __init__(self, capacity=10): ...

        async def run(self, owner): ...

    assert not resolve_workflow(Queue).init_takes_arguments


def test_init_with_different_arguments_from_run_is_rejected():
    with pytest.raises(TypeError, match="same arguments"):

        @workflow.define
        class Mismatched:
            def __init__(self, database): ...

            async def run(self): ...
