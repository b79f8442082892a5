from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, Field

from perdure import activity, workflow


class Line(BaseModel):
    id: UUID = Field(default_factory=uuid4)


class Receipt(BaseModel):
    lines: list[Line]


@activity.define
async def fetch_receipt() -> Receipt: ...


@activity.define
async def file_receipt(receipt: Receipt) -> None: ...


@workflow.define
async def approve() -> None:
    await file_receipt(await fetch_receipt())


@pytest.mark.parametrize(
    ("line", "markers"), [({}, ["marker perdure:input:6"]), ({"id": str(UUID(int=1))}, [])]
)
def test_a_field_that_a_result_lacks_is_filled_in_once(start_run, line, markers):
    run = start_run(approve, verify=False)
    run.decide()
    run.complete_activity(1, {"lines": [line]})
    run.events[-1].result = run.events[-1].result.replace(" ", "")
    assert run.decide() == [*markers, "activity file_receipt (id 2)"]
    run.deploy_code(approve)
    assert run.complete_activity(2).decide() == ["the workflow's return"]
