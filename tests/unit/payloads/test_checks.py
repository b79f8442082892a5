"""A value that passed a check in its sender stays valid, and any other value is checked."""

import dataclasses
import json
import time
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any

import pydantic
import pytest
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, WrapValidator

from perdure import PayloadError
from perdure.shared.payloads.codec import decode, encode, to_plain
from perdure.shared.payloads.codec.scope import ReceivedPayloads
from perdure.shared.payloads.comparison import has_same_arguments, remove_passed_checks
from perdure.shared.payloads.signature import Signature
from tests.unit.payloads.test_gaps import create_signature

COUPONS = {}  # the outside state that the checks read


@pytest.fixture(autouse=True)
def reset_coupons():
    COUPONS.update(SPRING=10, FALL=20)


def check_coupon(code):
    if code not in COUPONS:
        raise ValueError("unknown coupon")
    return code


def look_up_coupon(code, handler):
    return COUPONS[code] and handler(code)


type Coupon = Annotated[str, AfterValidator(check_coupon)]


class FieldCheck(BaseModel, strict=True):
    code: Coupon
    issued: datetime = datetime(2030, 1, 1, tzinfo=UTC)


class BeforeCheck(BaseModel):
    code: Annotated[str, BeforeValidator(check_coupon)]
    sizes: Annotated[tuple[int, ...], AfterValidator(lambda sizes: tuple(sorted(sizes)))] = (1, 2)


class WrapCheck(BaseModel):
    code: Annotated[str, WrapValidator(look_up_coupon)]


class ModelCheck(BaseModel):
    code: str

    @pydantic.model_validator(mode="after")
    def check_code(self):
        check_coupon(self.code)
        return self


class PostInitCheck(BaseModel):
    code: str

    def model_post_init(self, context):
        check_coupon(self.code)


class InitCheck(BaseModel, extra="forbid"):
    code: str

    def __init__(self, **data):
        super().__init__(**data)
        check_coupon(self.code)


@dataclasses.dataclass
class DataclassCheck:
    code: str

    def __post_init__(self):
        check_coupon(self.code)


CLASSES = [FieldCheck, BeforeCheck, WrapCheck, ModelCheck, PostInitCheck, InitCheck, DataclassCheck]


@pytest.mark.parametrize("gaps", [None, []])
@pytest.mark.parametrize("cls", CLASSES)
def test_value_stays_valid_after_its_check_starts_to_fail(cls, gaps):
    signature, value = create_signature(list[cls | int]), [cls(code="SPRING")]
    payload = signature.encode_result(value)
    COUPONS.clear()
    assert signature.decode_result(payload, gaps=gaps) == value
    assert not gaps


@pytest.mark.parametrize("gaps", [None, []])
@pytest.mark.parametrize("cls", CLASSES)
def test_value_that_no_sender_checked_is_checked(cls, gaps):
    signature = create_signature(cls)
    for payload in ('{"code":"WINTER"}', '{"code":"WINTER","removed":1}'):
        with pytest.raises(PayloadError):
            signature.decode_result(payload, gaps=gaps)
    assert signature.decode_recorded_result(payload).code == "WINTER"
    assert signature.decode_result('{"code":"FALL","removed":1}', gaps=[]).code == "FALL"


def test_future_datetime_stays_valid_after_its_date():
    date = datetime.now(UTC) + timedelta(seconds=0.5)
    payload = encode(date, pydantic.FutureDatetime)
    while datetime.now(UTC) <= date:
        time.sleep(0.05)
    assert decode(payload, pydantic.FutureDatetime) == date
    with pytest.raises(PayloadError, match="in the future"):
        decode(json.dumps(to_plain(payload)), pydantic.FutureDatetime)


def test_path_stays_valid_after_its_file_is_deleted(tmp_path):
    (path := tmp_path / "report.csv").touch()
    payload = encode(path, pydantic.FilePath)
    path.unlink()
    assert decode(payload, pydantic.FilePath) == path


def test_only_the_checks_that_the_sender_ran_are_tolerated():
    def check_length(code):
        assert len(code) < 5
        return code

    payload = encode("SPRING", Coupon)
    with pytest.raises(PayloadError, match="not valid"):
        decode(payload, Annotated[Coupon, AfterValidator(check_length)])
    with pytest.raises(PayloadError, match="at most 5 characters"):
        decode(payload, Annotated[str, Field(max_length=5), AfterValidator(check_coupon)])
    assert decode(payload, str) == decode(payload, Any) == to_plain(payload) == "SPRING"


def test_caller_cannot_claim_that_a_value_was_checked():
    payload = encode("SPRING", Coupon)
    COUPONS.clear()
    signature = create_signature(Coupon)
    with pytest.raises(PayloadError):
        signature.decode_result(encode(json.loads(payload)))
    with pytest.raises(PayloadError):
        signature.decode_arguments(f"[{payload}]", external=True)


def test_union_keeps_its_member():
    class Empty(BaseModel):
        pass

    class Even(BaseModel):
        number: int

        @pydantic.field_validator("number")
        @classmethod
        def check_even(cls, number):
            assert number % 2 == 0
            return number

    class Odd(BaseModel):
        number: int

    hint, value = list[ModelCheck | Even | Odd | Empty], [ModelCheck(code="FALL"), Odd(number=1)]
    payload = encode(value, hint)
    COUPONS.clear()
    assert decode(payload, hint) == value


def test_only_a_received_value_can_be_sent_after_its_check_fails():
    def forward(order: FieldCheck, note: str) -> Coupon: ...

    signature, received = Signature("forward", forward), ReceivedPayloads()
    payload = signature.encode_arguments([FieldCheck(code="SPRING"), "FALL"])
    expected = signature.encode_result("SPRING")
    received.add_payload(signature.decode_arguments, payload)
    COUPONS.clear()
    assert signature.encode_result("SPRING", received.has_failure) == expected
    with pytest.raises(PayloadError, match="unknown coupon"):
        signature.encode_result("FALL", received.has_failure)


def test_payload_without_its_checks_is_that_of_release_0_1_0():
    def apply(code: Coupon, check: FieldCheck, *, other: Coupon): ...

    signature = Signature("apply", apply)
    payload = signature.encode_arguments(["FALL", FieldCheck(code="FALL")], {"other": "SPRING"})
    released = (
        '["FALL",{"$py":"unset","fields":{"":[["issued"]]},'
        '"value":{"code":"FALL","issued":"2030-01-01T00:00:00Z"}},'
        '{"$py":"keywords","value":{"other":"SPRING"}}]'
    )
    COUPONS.clear()
    assert payload != released == remove_passed_checks(payload)
    assert has_same_arguments(signature, released, payload)
    assert not has_same_arguments(signature, released.replace("SPRING", "FALL"), payload)
