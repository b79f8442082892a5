from perdure.shared.protocol.state import Run, SwfRunState
from perdure.shared.protocol.value_types import Route, RunSpec


def test_an_swf_deciders_task_list_overrides_that_of_the_run():
    spec = RunSpec("order", "1", "first", domain="shop")
    run = Run("id", "run", spec, 0, "request", swf=SwfRunState())
    assert run.get_route() == Route("decision", "first", "order", "1", "shop")
    run.swf.queue = "second"
    assert run.get_route() == Route("decision", "second", "order", "1", "shop")
