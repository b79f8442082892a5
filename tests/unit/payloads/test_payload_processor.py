import zlib

import msgspec
import pytest

from perdure import Failure, PayloadError, SettingsError, Unavailable
from perdure.shared.config.settings import Settings
from perdure.shared.payloads import failures
from perdure.shared.payloads.payload_processor import (
    GRAPH_WORKFLOW_NAME,
    PayloadProcessor,
    find_blob_references,
)
from perdure.shared.protocol import decisions
from perdure.shared.protocol.messages import DecisionTaskResult
from perdure.shared.protocol.value_types import RunSpec, SignalData, TaskToken

LARGE_PAYLOAD = f'"{"é" * 1000}"'


class ZlibCodec:
    encode = staticmethod(zlib.compress)
    decode = staticmethod(zlib.decompress)


def create_processor(codec=None, **settings):
    return PayloadProcessor.from_settings(Settings(payload_limit=1024, **settings), codec)


async def encode_payload(processor, payload, workflow_id):
    return (await processor.encode_payloads(SignalData("signal", payload), workflow_id)).input


def list_files(directory, name="*"):
    return [path for path in directory.rglob(name) if path.is_file()]


def build_decision_result(payload):
    failure = Failure("secret", "secret")
    failure.__cause__ = ValueError("secret")
    info = msgspec.structs.replace(failures.encode_failure(failure), traceback="secret")
    decision_list = [
        decisions.StartChildWorkflowExecution("child", RunSpec("ship"), payload),
        decisions.ContinueAsNewWorkflowExecution(
            RunSpec("a"), None, (SignalData("s", '"secret"'),)
        ),
        decisions.FailWorkflowExecution(info),
    ]
    return DecisionTaskResult(TaskToken("parent", 0, 1), decision_list, {"update": info})


async def test_passthrough_processor_only_checks_the_size_in_bytes():
    processor, record = create_processor(), build_decision_result("1")
    assert processor.is_passthrough
    assert await processor.encode_payloads(record, "parent") is record
    with pytest.raises(PayloadError, match="the result is 2,002 bytes, over the limit of 1,024"):
        processor.check_size(LARGE_PAYLOAD, "the result")
    assert (
        processor.get_workflow_processor(GRAPH_WORKFLOW_NAME).check_size(LARGE_PAYLOAD)
        == LARGE_PAYLOAD
    )


async def test_codec_encodes_every_payload_and_failure_text():
    record, processor = build_decision_result('"secret"'), create_processor(ZlibCodec)
    encoded = await processor.encode_payloads(record, "parent")
    assert b"secret" not in msgspec.json.encode(encoded)
    assert encoded.decisions[2].failure.type == "Failure"
    assert await processor.decode_payloads(encoded) == record


@pytest.mark.parametrize("codec", [None, ZlibCodec])
@pytest.mark.parametrize("text", ["~blob:x", "~codec:!", "~text:", "~"])
async def test_text_with_a_reserved_prefix_round_trips(tmp_path, codec, text):
    processor = create_processor(codec, blob_url=str(tmp_path))
    assert await processor.decode_payload(await encode_payload(processor, text, "a")) == text


async def test_missing_or_wrong_codec_is_reported(tmp_path):
    class WrongCodec(ZlibCodec):
        decode = staticmethod(bytes.fromhex)

    encoded = await encode_payload(create_processor(ZlibCodec), "1", "a")
    with pytest.raises(PayloadError, match="set PERDURE_CODEC"):
        await create_processor(blob_url=str(tmp_path)).decode_payload(encoded)
    with pytest.raises(PayloadError, match="could not decode"):
        await create_processor(WrongCodec).decode_payload(encoded)


async def test_a_codec_is_loaded_from_the_settings(tmp_path):
    source = tmp_path / "reversing.py"
    source.write_text("class Codec:\n    encode = decode = staticmethod(lambda data: data[::-1])\n")
    processor = PayloadProcessor.from_settings(Settings(codec=f"{source}:Codec"))
    assert await encode_payload(processor, "12", "a") == "~codec:MjE="
    for invalid_source in (str(source), f"{source}:Missing", "no_such_module:codec", "math:pi"):
        with pytest.raises(SettingsError, match="the codec"):
            PayloadProcessor.from_settings(Settings(codec=invalid_source))


@pytest.mark.parametrize("codec", [None, ZlibCodec])
async def test_large_payload_is_stored_as_one_blob(tmp_path, codec):
    processor = create_processor(codec, blob_url=str(tmp_path), namespace="../up")
    reference = await encode_payload(processor, LARGE_PAYLOAD, "../order")
    assert len(reference) < 200
    assert await encode_payload(processor, LARGE_PAYLOAD, "../order") == reference
    assert await processor.decode_payload(reference) == LARGE_PAYLOAD
    [data_file] = list_files(tmp_path, "data")
    assert ("é".encode() * 9 in data_file.read_bytes()) == (codec is None)


async def test_changed_or_missing_blob_is_reported(tmp_path):
    processor = create_processor(blob_url=tmp_path.as_uri())
    reference = await encode_payload(processor, LARGE_PAYLOAD, "a")
    [data_file] = list_files(tmp_path, "data")
    data_file.write_bytes(b"t1")
    with pytest.raises(PayloadError, match="has changed"):
        await processor.decode_payload(reference)
    data_file.unlink()
    with pytest.raises(PayloadError, match="is missing"):
        await processor.decode_payload(reference)
    with pytest.raises(PayloadError, match=r"blob reference .*elsewhere.* does not match"):
        await processor.decode_payload("~blob:../../elsewhere")


async def test_storage_error_raises_unavailable(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(Unavailable, match="PERDURE_BLOB_URL"):
        await encode_payload(create_processor(blob_url=str(tmp_path / "file")), LARGE_PAYLOAD, "a")


@pytest.mark.parametrize("scheme", ["file", "memory"])
async def test_blob_is_deleted_when_its_last_reader_releases_it(tmp_path, scheme):
    processor = create_processor(blob_url=f"{scheme}://{tmp_path}")
    references = find_blob_references(
        await processor.encode_payloads(build_decision_result(LARGE_PAYLOAD), "parent")
    )
    [reference] = references
    await processor.release_blobs("parent", references)
    assert await processor.decode_payload(reference, "subscriber") == LARGE_PAYLOAD
    await processor.release_blobs("child", references)
    assert await processor.decode_payload(reference) == LARGE_PAYLOAD
    await processor.release_blobs("subscriber", references)
    await processor.release_blobs("subscriber", references)
    with pytest.raises(PayloadError, match="is missing"):
        await processor.decode_payload(reference)
    assert list_files(tmp_path) == []
