"""Workflows as a simpleflow user writes them, with no import from Perdure."""

from simpleflow import Workflow, activity, futures
from simpleflow.canvas import Chain, Group

define_activity = activity.with_attributes(task_list="activities", version="1")


@define_activity
def add_one(value):
    return value + 1


@define_activity
def double_value(value):
    return value * 2


class Base(Workflow):
    version = "1"
    task_list = "decisions"


class Child(Base):
    name = "child"

    def run(self, value):
        return self.submit(double_value, value).result


class AllFeatures(Base):
    name = "all_features"

    def run(self, value):
        chain = self.submit(Chain((add_one, value), double_value, send_result=True))
        futures.wait(chain)
        self.submit(self.start_timer("long", 600))
        futures.wait(self.submit(self.record_marker("midway")), self.submit(self.wait_signal("go")))
        group = self.submit(Group(*[(double_value, number) for number in range(4)]))
        child = self.submit(Child, 21)
        futures.wait(group, child, self.submit(self.start_timer("short", 1)))
        futures.wait(self.submit(self.cancel_timer("long")))
        return [chain.result, group.result, child.result]


class SignalWaiter(Base):
    name = "signal_waiter"

    def run(self):
        futures.wait(self.submit(self.wait_signal("never")))
