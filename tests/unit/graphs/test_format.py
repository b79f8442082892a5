import json

import pytest

from perdure import Graph, GraphError, Limit, PayloadError, Retry, activity
from perdure.graphs.rendering import render_graph
from perdure.shared.graphs.options import apply_json_options
from perdure.shared.protocol.value_types import ActivitySpec
from tests.support.processes import CHECKOUT

REPORT = CHECKOUT / "examples/graph/report.json"
TASK_TYPE = {"type": "test", "version": "1", "isIdempotent": True}


def build_task(task_id, *children, **fields):
    return {"taskId": task_id, "childrenTaskIds": list(children), **fields}


def parse_tasks(*tasks, root="a"):
    """Parses a file that has one task per line, starting at line 2."""
    lines = ",\n".join(map(json.dumps, tasks))
    return Graph.parse(f'{{"rootTaskId": "{root}", "tasks": [\n{lines}]}}'.encode(), "g.json")


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        (
            [
                build_task("a", "b"),
                build_task("b", "c"),
                build_task("c", "d"),
                build_task("d", "b"),
            ],
            "g.json:5: tasks[3].childrenTaskIds closes a cycle: b -> c -> d -> b",
        ),
        ([build_task("a", "a")], "g.json:2: tasks[0].childrenTaskIds closes a cycle: a -> a"),
        (
            [build_task("a"), build_task("a")],
            "g.json:3: tasks[1].taskId is 'a', a duplicate of the id of",
        ),
        (
            [build_task("a", "x")],
            "g.json:2: tasks[0].childrenTaskIds[0] is the unknown task id 'x'",
        ),
        ([build_task("b")], "g.json:1: rootTaskId is the unknown task id 'a'"),
        (
            [build_task("a"), build_task("b", "c"), build_task("c")],
            "g.json:3: tasks[1] ('b') is unreachable",
        ),
        ([build_task("a", taskTyp=TASK_TYPE)], "g.json:2: tasks[0].taskTyp is unknown; expected"),
        (
            [build_task("a", TaskType=TASK_TYPE | {"model": "x", "option": {"timeout": 1}})],
            "tasks[0].taskType.option is unknown; expected options",
        ),
        ([{"taskId": "a"}], "g.json:2: tasks[0].childrenTaskIds is missing"),
        ([build_task("a", childrenTaskIds="b")], "childrenTaskIds should be a list; got 'b'"),
        ([build_task("a", None)], "childrenTaskIds[0] should be a string; got None"),
        ([build_task("")], "tasks[0].taskId is invalid: the value must have 1 to 256 characters"),
        ([build_task("a", taskType=TASK_TYPE | {"type": ""})], "taskType.type is invalid"),
        ([build_task("a", taskType="test")], "tasks[0].taskType should be an object"),
        (
            [build_task("a", taskType=TASK_TYPE | {"isIdempotent": "maybe"})],
            "isIdempotent should be true or",
        ),
        (
            [build_task("a", taskType=TASK_TYPE | {"mode": 3})],
            "taskType.mode should be 0 (standard)",
        ),
        (
            [build_task("a", taskType=TASK_TYPE | {"options": {"timeout": -1}})],
            "options is invalid: timeout",
        ),
        (
            [
                build_task(
                    "a", taskType=TASK_TYPE | {"mode": 1}, metaData={"__submit_value": "soon"}
                )
            ],
            "metaData.__submit_value should be a time in milliseconds",
        ),
        (
            [build_task("a", taskType=TASK_TYPE | {"mode": 2}, metaData={"__submit_value": 2**40})],
            "__submit_value should be a whole number from",
        ),
        ([build_task("a", metaData=["x"])], "metaData should be an object or a list of objects"),
        ([build_task("a", metaData=[{"k": 1}, {"k": 2}])], "metaData[1] gives 'k' a second"),
        ([build_task("a", metaData={"k": "\ud800"})], "lone surrogate"),
    ],
    ids=lambda part: part[-30:] if isinstance(part, str) else "",
)
def test_an_invalid_file_is_rejected_with_its_line_and_path(tasks, message):
    with pytest.raises(GraphError) as raised:
        parse_tasks(*tasks)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", ":1: not valid JSON"),
        (b'{\n"tasks": [1,]}', ":2: not valid JSON"),
        (b"[]", ":1: the graph should be an object"),
        ('{\n"é": 1}'.encode("cp1252"), ":2: not UTF-8"),
        (b'{"tasks": [], "tasks": [1]}', "'tasks' is given twice"),
        (b"[" * 500_000, "nested too deeply"),
    ],
    ids=range(6),
)
def test_malformed_text_is_rejected(data, message):
    with pytest.raises(GraphError, match=message):
        Graph.parse(data)


@pytest.mark.parametrize(
    "reencode",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("taskType", "tasktype").replace("metaData", "META_DATA").encode(),
        lambda text: text.replace('"1"', "1").replace("false", '"FALSE"').encode(),
        lambda text: text.replace('"taskId"', '"note": 1, "taskId"').encode(),
    ],
)
def test_encoding_and_spelling_variants_parse_to_the_same_graph(reencode):
    assert Graph.parse(reencode(REPORT.read_text())).to_json() == json.loads(REPORT.read_text())


def test_metadata_as_a_list_is_one_dict_and_an_empty_type_is_a_container():
    graph = parse_tasks(
        build_task(
            "a", metaData=[{"x": 1}, {"y": 2}], taskType=TASK_TYPE | {"type": "", "version": ""}
        )
    )
    assert (graph.tasks["a"].metadata, graph.tasks["a"].type) == ({"x": 1, "y": 2}, None)


def test_a_long_cycle_needs_no_recursion_and_gets_a_short_message():
    with pytest.raises(GraphError, match=r"0 -> 1 .* \(4,981 more\) .* 4999 -> 0$"):
        parse_tasks(
            *(build_task(str(index), str((index + 1) % 5000)) for index in range(5000)), root="0"
        )


def test_a_graph_built_in_python_is_checked_too():
    graph = Graph()
    graph.add("a", after="b")
    with pytest.raises(GraphError, match="duplicate task id 'a'"):
        graph.add("a")
    with pytest.raises(PayloadError, match="metadata of task 'c'"):
        graph.add("c", metadata={"file": object()})
    with pytest.raises(GraphError, match="after the unknown task 'b'"):
        graph.check()
    graph.add("b", after=["a"])
    with pytest.raises(GraphError, match="a -> b -> a"):
        graph.check()


def test_call_options_survive_the_file_format_whatever_the_deciders_defaults():
    @activity.define(timeout=5, retry=Retry(3, initial=0.007, never=KeyError))
    async def step(task): ...

    configured = step.with_options(timeout=None, limit=Limit("db", rate=2, per=1.1))
    graph = Graph()
    graph.add("a", configured, priority=3)
    options = Graph.from_json(json.loads(json.dumps(graph.to_json()))).tasks["a"].type.options
    for defaults in (step.spec, ActivitySpec("step")):
        assert apply_json_options(defaults, options) == configured.with_options(priority=3).spec


def test_rendering_joins_each_task_to_exactly_its_parents():
    parents = {"a": [], "b": ["a"], "c": ["a"], "d": ["b", "c"], "e": ["c"], "f": ["d", "e"]}
    rows = render_graph(parents, {task_id: task_id for task_id in parents})
    assert [row.rstrip() for row in rows] == ["a", "├─b", "c │", "├─d", "e │", "f─╯"]
