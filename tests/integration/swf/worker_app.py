"""Perdure activities that an SWF decider schedules, and a payload codec."""

from uuid import UUID, uuid4

from pydantic import BaseModel, Field

from perdure import Failure, activity


class ReversingCodec:
    def encode(self, data):
        return data[::-1]

    decode = encode


class Declined(Failure):
    pass


class Options(BaseModel):
    key: UUID = Field(default_factory=uuid4)


@activity.define(name="step")
def add_share(value: int, by: int = 1, options: Options | None = None) -> int:
    if value < 0:
        raise Declined("no negatives", details={"value": value})
    return value // by + value
