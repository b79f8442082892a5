import pytest

from perdure import workflow


@workflow.define
class AssigningQueries:
    def __init__(self) -> None:
        self.items: list[int] = []
        self.open = True

    async def run(self) -> None:
        await workflow.wait_until(lambda: False)

    def reset(self) -> None:
        self.items = []

    @workflow.query
    def same_value(self) -> None:
        self.open = True

    @workflow.query
    def augmented_assignment(self) -> None:
        self.items += [1]

    @workflow.query
    def equal_value_in_a_helper(self) -> None:
        self.reset()


@pytest.mark.parametrize("name", ["same_value", "augmented_assignment", "equal_value_in_a_helper"])
def test_a_query_that_assigns_to_self_is_rejected(start_run, name):
    run = start_run(AssigningQueries)
    run.decide()
    assert "assigned to self." in run.cached_replay.run_query(name, "[]").message


def pop_item(instance):
    return instance.items.pop()


@workflow.define
class MutatingQueries:
    def __init__(self) -> None:
        self.items = [1, 2]
        self.unpicklable = Unpicklable()

    async def run(self) -> None:
        await workflow.wait_until(lambda: False)

    @workflow.query
    def read_attribute(self) -> int:
        return len(self.items)

    @workflow.query
    def pop_directly(self) -> int:
        return self.items.pop()

    @workflow.query
    def pop_in_a_function(self) -> int:
        return pop_item(self)

    @workflow.query
    def pop_in_a_closure(self) -> int:
        return next(self.items.pop() for _ in range(1))


class Unpicklable:
    def __reduce_ex__(self, protocol):
        raise RuntimeError("cannot be fingerprinted")


def test_attributes_that_a_query_does_not_read_are_not_fingerprinted(start_run):
    run = start_run(MutatingQueries)
    run.decide()
    assert run.cached_replay.run_query("read_attribute", "[]") == "2"
    assert not run.cached_replay.invalidated


@pytest.mark.parametrize("name", ["pop_directly", "pop_in_a_function", "pop_in_a_closure"])
def test_an_in_place_change_is_discarded(start_run, name):
    run = start_run(MutatingQueries)
    run.decide()
    assert [run.run_query(name), run.run_query(name)] == [2, 2]
