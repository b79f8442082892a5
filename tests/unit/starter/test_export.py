import json

import pytest

from perdure.shared.protocol.events import ActivityTaskFailed, MarkerRecorded, RetrySummary
from perdure.shared.protocol.value_types import FailureInfo
from perdure.starter.visibility.export import event_from_json, event_to_json


@pytest.mark.parametrize(
    "payload",
    [None, "null", "", "not json", '"text"', "[1, 2]", "1e3", '{"input":{"details":1}}', "NaN"],
)
def test_any_payload_survives_a_round_trip(payload):
    failure = FailureInfo("E", details=payload, members=(FailureInfo("F", details=payload),))
    for event in (
        MarkerRecorded(1, 5, 0, "mark", payload),
        ActivityTaskFailed(2, 6, 1, 1, failure, RetrySummary(2, failure)),
    ):
        assert event_from_json(json.loads(json.dumps(event_to_json(event)))) == event


def test_an_unknown_event_type_is_rejected():
    with pytest.raises(ValueError, match="not an exported event"):
        event_from_json({"id": 1, "type": "UnknownEvent"})
