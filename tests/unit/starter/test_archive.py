"""Pins the archive's paths and file format, which every later release must still read."""

import io
from compression import zstd

import msgspec
import pytest

from perdure.shared.protocol.events import MarkerRecorded
from perdure.shared.protocol.state import Run
from perdure.shared.protocol.value_types import RunSpec, Status
from perdure.starter.storage.archive import Archive

DIGEST = "0bafe22156d2698c143b86040446d366ead863ba600d5c924f3d15c786ef4057"  # of "order-1"
RUN_DIRECTORY = f"shop%2Eeu/runs/{DIGEST[:2]}/{DIGEST[2:]}"
STARTED_PREFIX = "shop%2Eeu/started/00000000/0000000000/000000000001000"
PAGES = [
    [MarkerRecorded(event_id, 5, 0, "marker", None) for event_id in ids] for ids in ([1, 2], [3])
]


def build_run(run_id, **fields):
    fields = {"status": Status.COMPLETED, "closed_ms": 172_800_001, "last_event_id": 3} | fields
    return Run("order-1", run_id, RunSpec("order"), 1_000, start_request_id="request", **fields)


async def iter_pages():
    for page in PAGES:
        yield page


def list_files(directory):
    return {str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file()}


async def test_paths_are_pinned(tmp_path):
    archive = Archive(str(tmp_path), "shop.eu")
    await archive.put(build_run("0a", status=Status.CONTINUED, continued_as="0b"), iter_pages())
    await archive.put(build_run("0b"), iter_pages())
    assert list_files(tmp_path) == {
        f"{RUN_DIRECTORY}/0a",
        f"{RUN_DIRECTORY}/0b",
        f"{RUN_DIRECTORY}/ends/000000000001000-0b",
        f"shop%2Eeu/closed/00000002/000000172800001-{DIGEST}-0a",
        f"shop%2Eeu/closed/00000002/000000172800001-{DIGEST}-0b",
        f"{STARTED_PREFIX}-0a-{DIGEST}-50000000000000000020000",
        f"{STARTED_PREFIX}-0b-{DIGEST}-8021001000000840800800a080010000",
    }


@pytest.mark.parametrize("compress", [False, True], ids=["format 1", "format 2"])
async def test_a_file_has_length_prefixed_blocks_for_the_run_and_for_each_page(tmp_path, compress):
    archive, run = Archive(str(tmp_path), "shop.eu"), build_run("0a")
    assert await archive.put(run, iter_pages(), compress=compress)
    file = io.BytesIO((tmp_path / RUN_DIRECTORY / "0a").read_bytes())
    for value in run, *PAGES:
        assert file.read(int.from_bytes(file.read(8), "big")) == msgspec.msgpack.encode(value)
        if compress and value is run:
            file = io.BytesIO(zstd.decompress(file.read()))
    assert file.read() == b""
    assert [page async for page in archive.iter_history_pages(run, 1, 3)] == PAGES


async def test_an_incomplete_history_leaves_no_file(tmp_path):
    archive = Archive(str(tmp_path), "shop.eu")
    assert not await archive.put(build_run("0a", last_event_id=4), iter_pages())
    assert list_files(tmp_path) == set()
