"""A decorator, an override or a method runs as Python would run it, or is rejected at load time."""

import asyncio
import dataclasses
import functools
import sys
from types import MethodType, ModuleType

import lazy_object_proxy
import pytest
import wrapt

import perdure
from perdure import AppError, activity, testing, workflow
from perdure.shared.definitions.app import App


def wrap_async(function):
    @functools.wraps(function)
    async def call_function(*args):
        return f"audited {await function(*args)}"

    return call_function


def wrap_sync(function):
    @functools.wraps(function)
    def call_function(*args):
        if "forbidden" in args:
            raise perdure.Failure("not authorized")
        return function(*args)

    return call_function


def wrap_without_metadata(function):
    return lambda *args: function(*args)


class WrapperObject:
    def __init__(self, function):
        functools.update_wrapper(self, function)

    def __call__(self, *args):
        return wrap_sync(self.__wrapped__)(*args)


class WrapperDescriptor(WrapperObject):
    def __get__(self, instance, owner):
        return self if instance is None else MethodType(self, instance)


class OpaqueWrapper:
    def __init__(self, function):
        self.functions = [function]

    def __call__(self, *args):
        return self.functions[0](*args)


@wrapt.decorator
def wrap_with_proxy(function, instance, args, kwargs):
    return wrap_sync(function)(*args)


def derive_class(cls):
    return type("Audited", (cls,), {})


METHOD_DECORATORS = [wrap_sync, WrapperDescriptor, wrap_with_proxy]
HIDING_DECORATORS = [wrap_without_metadata, OpaqueWrapper, functools.partial]


@pytest.fixture
def load_source(monkeypatch):
    def execute_as_module(source, **variables):
        module = ModuleType("shop")
        monkeypatch.setitem(sys.modules, "shop", module)
        vars(module).update(activity=activity, workflow=workflow, **variables)
        exec(compile(source, "shop.py", "exec"), vars(module))
        return module

    return execute_as_module


@pytest.mark.parametrize(
    "decorators",
    [
        *([decorator, workflow.define] for decorator in (*METHOD_DECORATORS, WrapperObject)),
        [workflow.define, wrap_sync],
        [workflow.define, wrap_with_proxy],
    ],
)
async def test_decorator_on_a_workflow_runs(decorators, load_source):
    source = "@outer\n@inner\nasync def greet(name: str) -> str: return name"
    module = load_source(source, outer=decorators[0], inner=decorators[1])
    async with testing.environment(module) as environment:
        assert await environment.client.run(module.greet, "ada") == "ada"
        with pytest.raises(perdure.WorkflowFailed, match="not authorized"):
            await environment.client.run(module.greet, "forbidden")


@pytest.mark.parametrize("decorator", METHOD_DECORATORS)
async def test_decorator_above_an_inherited_handler_runs(decorator):
    class Base:
        names = ()

        async def run(self) -> None:
            await workflow.wait_until(lambda: False)

        @decorator
        @workflow.signal
        async def add(self, name: str) -> None:
            self.names += (name,)

        @decorator
        @workflow.query
        def count(self, name: str) -> int:
            return self.names.count(name)

        @decorator
        @workflow.update
        async def join(self, first: str, second: str) -> str:
            return first + second

        @decorator
        @workflow.update
        def echo(self, name: str) -> str:
            return name

        @decorator
        @echo.validator
        def _validate_echo(self, name: str) -> None: ...

    @workflow.define
    class Roster(Base): ...

    async with testing.environment(Roster) as environment:
        handle = await environment.client.start(Roster)
        await handle.signal(Roster.add, "ada")
        assert await handle.query(Roster.count, "ada") == 1
        assert await handle.update(Roster.join, "a", "b") == "ab"
        with pytest.raises(perdure.QueryFailed, match="not authorized"):
            await handle.query(Roster.count, "forbidden")
        with pytest.raises(perdure.Failure, match="not authorized"):
            await handle.update(Roster.join, "a", "forbidden")
        with pytest.raises(perdure.UpdateRejected, match="not authorized"):
            await handle.update(Roster.echo, "forbidden")
        await handle.signal(Roster.add, "forbidden")
        with pytest.raises(perdure.WorkflowFailed, match="not authorized"):
            await handle.result()


@pytest.mark.parametrize("slots", [False, True])
async def test_class_decorators_above_define_apply(slots):
    def audit_methods(cls):
        cls.run, cls.close = wrap_async(cls.run), wrap_async(cls.close)
        return cls

    @audit_methods
    @dataclasses.dataclass(slots=slots)
    @workflow.define
    class Order:
        owner: str
        is_closed: bool = dataclasses.field(default=False, init=False)

        async def run(self, owner: str) -> str:
            await workflow.wait_until(lambda: self.is_closed)
            return self.owner

        @workflow.update
        async def close(self) -> str:
            self.is_closed = True
            return "close"

    async with testing.environment(Order) as environment:
        handle = await environment.client.start(Order, "ada")
        assert await handle.update(Order.close) == "audited close"
        assert await handle.result() == "audited ada"


@pytest.mark.parametrize(
    ("source", "decorator"),
    [
        *(
            ("@activity.define\nasync def step(): ...", decorator)
            for decorator in (*HIDING_DECORATORS, *METHOD_DECORATORS, functools.cache)
        ),
        *(("@workflow.define\nasync def step(): ...", wrapper) for wrapper in HIDING_DECORATORS),
        *(
            ("@workflow.define\nclass step:\n async def run(self): ...", decorator)
            for decorator in (wrap_sync, wrap_without_metadata, derive_class)
        ),
    ],
)
def test_decorator_that_hides_a_definition_is_rejected(source, decorator, load_source):
    module = load_source(f"@decorator\n{source}", decorator=decorator)
    with pytest.raises(AppError, match=r"shop\.py:\d: \w+ step is hidden by a wrapper"):
        App(module)
    with pytest.raises(AppError, match=r"step is hidden by a wrapper|is not a module"):
        App(module.step)
    importer = ModuleType("importer")
    importer.alias = module.step
    with pytest.raises(AppError, match="step is hidden by a wrapper"):
        App(importer)


def test_helpers_and_lazy_proxies_are_not_mistaken_for_decorators(load_source):
    source = """
@activity.define
async def charge(cents): ...
@workflow.define
class Order:
    async def run(self): ...
class RushOrder(Order): ...
charge_fee, audited_charge = partial(charge, 5), wrap(charge)
class Settings:
    step = charge.with_options(priority=1)
    database = proxy
"""
    proxy = lazy_object_proxy.Proxy(lambda: pytest.fail("the proxy was evaluated"))
    app = App(load_source(source, partial=functools.partial, wrap=wrap_sync, proxy=proxy))
    assert (list(app.activities), list(app.workflows)) == ([("charge", "")], [("Order", "")])


def test_workflow_with_and_without_its_wrapper_is_rejected():
    @workflow.define
    async def report() -> str: ...

    with pytest.raises(AppError, match="both with and without a wrapper"):
        App(report, wrap_async(report))


@pytest.mark.parametrize(
    "decorator", [*HIDING_DECORATORS, WrapperObject, property, staticmethod, classmethod]
)
@pytest.mark.parametrize("mark", [workflow.signal, workflow.query, workflow.update])
def test_decorator_that_hides_a_handler_is_rejected(decorator, mark):
    class Base:
        @decorator
        @mark
        def close(self): ...

    with pytest.raises(TypeError, match=r"Cart\.close (is hidden by a decorator|must be a method)"):

        @workflow.define
        class Cart(Base):
            async def run(self): ...


def test_async_query_under_a_def_wrapper_is_rejected():
    async def get_size(self): ...

    with pytest.raises(TypeError, match="must be a plain def"):
        workflow.query(wrap_sync(get_size))


class Account:
    async def run(self) -> None:
        await workflow.wait_until(lambda: False)

    @workflow.update
    def withdraw(self, amount: int) -> int:
        return amount

    @withdraw.validator
    def validate(self, amount: int) -> None:
        assert amount != 1

    @workflow.update
    def deposit(self, amount: int) -> int:
        return amount


class OverridesValidator(Account):
    def validate(self, amount: int) -> None:
        assert amount != 2


class OverridesUpdate(Account):
    @workflow.update
    def withdraw(self, amount: int) -> int:
        return amount


class OverridesBoth(OverridesUpdate, OverridesValidator): ...


class RegistersValidator(Account):
    @Account.withdraw.validator
    def validate_limit(self, amount: int) -> None:
        assert amount != 2


class ReusesValidatorName(Account):
    @Account.deposit.validator
    def validate(self, amount: int) -> None:
        assert amount != 2


@pytest.mark.parametrize(
    ("base", "expected_rejections"),
    [
        (Account, [("withdraw", 1)]),
        (OverridesValidator, [("withdraw", 2)]),
        (OverridesUpdate, [("withdraw", 1)]),
        (OverridesBoth, [("withdraw", 2)]),
        (RegistersValidator, [("withdraw", 2)]),
        (ReusesValidatorName, [("withdraw", 1), ("deposit", 2)]),
    ],
)
async def test_validator_is_resolved_for_each_class(base, expected_rejections):
    cls, rejections = workflow.define(derive_class(base)), []
    async with testing.environment(cls) as environment:
        handle = await environment.client.start(cls)
        for call in [(name, amount) for name in ("withdraw", "deposit") for amount in (1, 2)]:
            try:
                await handle.update(*call)
            except perdure.UpdateRejected:
                rejections.append(call)
    assert rejections == expected_rejections


async def validate_async(self, amount): ...


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (validate_async, "plain def"),
        (lambda self, amount: (yield), "generator"),
        (lambda self: None, "same arguments"),
        (None, "must be a method"),
    ],
)
def test_invalid_validator_override_is_rejected(override, message):
    with pytest.raises(TypeError, match=message):
        workflow.define(type("Savings", (Account,), {"validate": override}))


async def test_static_and_bound_class_methods_are_activities(load_source):
    source = """
class Calculator:
    factor = 3
    @staticmethod
    @activity.define
    async def double(number: int) -> int: return 2 * number
    @activity.define
    @staticmethod
    async def negate(number: int) -> int: return -number
    @classmethod
    def scale(cls, number: int) -> int: return cls.factor * number
scale = activity.define(Calculator.scale)
@workflow.define
async def compute() -> list[int]:
    return [await Calculator.double(1), await Calculator().negate(1), await scale(1)]
"""
    module = load_source(source)
    assert list(App(module.Calculator).activities) == [("double", ""), ("negate", "")]
    async with testing.environment(module) as environment:
        assert await environment.client.run(module.compute) == [2, -1, 3]


@pytest.mark.parametrize(
    ("decorators", "parameter", "message"),
    [
        (("classmethod", "activity.define"), "cls", "is a class method"),
        (("classmethod", "activity.define"), "owner", "is a class method"),
        (("activity.define", "classmethod"), "cls", "is a class method"),
        (("wrap", "activity.define"), "number", "is hidden by a wrapper"),
    ],
)
def test_unusable_activity_in_a_class_is_rejected(decorators, parameter, message, load_source):
    source = "class Service:\n @{}\n @{}\n def scale({}): ...".format(*decorators, parameter)
    with pytest.raises((TypeError, AppError), match=f"activity scale {message}"):
        App(load_source(source, wrap=wrap_sync))


def run_to_completion(function):
    @functools.wraps(function)
    def call_function(*args):
        return asyncio.run(function(*args))

    return call_function


@pytest.mark.parametrize("decorator", [*METHOD_DECORATORS, *HIDING_DECORATORS, staticmethod])
async def test_async_activity_under_a_def_wrapper_runs_on_the_workers_loop(decorator):
    loop = asyncio.get_running_loop()

    @activity.define(name="check")
    @decorator
    async def check_loop(name: str) -> bool:
        if name == "declined":
            raise perdure.Failure(activity.info().activity)
        return asyncio.get_running_loop() is loop

    @workflow.define
    async def run_check(name: str) -> bool:
        return await check_loop(name)

    assert await check_loop("direct") is True
    async with testing.environment(run_check, check_loop) as environment:
        assert await environment.client.run(run_check, "ada") is True
        with pytest.raises(perdure.WorkflowFailed, match="Failure: check"):
            await environment.client.run(run_check, "declined")


@activity.define(process=True)
@wrap_sync
async def get_activity_name() -> str:
    await asyncio.sleep(0)
    return activity.info().activity


async def test_def_wrappers_that_run_a_loop_or_use_a_subprocess():
    @activity.define
    @run_to_completion
    async def get_text() -> str:
        return "own loop"

    @workflow.define
    async def call_both() -> list[str]:
        return [await get_text(), await get_activity_name()]

    async with testing.environment(call_both, get_text, get_activity_name) as environment:
        assert await environment.client.run(call_both) == ["own loop", "get_activity_name"]


async def test_async_activity_under_a_def_wrapper_cleans_up_before_a_cancel_returns():
    started, steps = asyncio.Event(), []

    @activity.define
    @wrap_sync
    async def wait_forever() -> None:
        try:
            started.set()
            await asyncio.Event().wait()
        finally:
            activity.heartbeat()
            await asyncio.sleep(0.01)
            steps.append("cleanup")

    @workflow.define
    async def run_activity() -> None:
        await wait_forever()

    async with testing.environment(run_activity, wait_forever) as environment:
        handle = await environment.client.start(run_activity)
        await started.wait()
        await handle.cancel()
        with pytest.raises(perdure.WorkflowCancelled):
            await handle.result()
        assert steps == ["cleanup"]


async def test_def_wrapper_below_a_handler_may_return_a_coroutine_or_skip_it():
    def skip_guests(function):
        return lambda self, name: None if name == "guest" else function(self, name)

    @workflow.define
    class Door:
        name = None

        async def run(self) -> str:
            await workflow.wait_until(lambda: self.name)
            return self.name

        @workflow.signal(name="open")
        @skip_guests
        async def open_door(self, name):
            self.name = name

    async with testing.environment(Door) as environment:
        handle = await environment.client.start(Door)
        for name in "guest", "ada":
            await handle.signal(Door.open_door, name)
        assert await handle.result() == "ada"
