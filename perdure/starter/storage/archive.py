"""Stores closed runs on any fsspec file system. Payloads stay encoded as they were in the store.

Under the namespace's directory, where <digest> is the SHA-256 of the workflow id:

    runs/<digest[:2]>/<digest[2:]>/<run id>                  the run's record, events and streams
    runs/<digest[:2]>/<digest[2:]>/ends/<started>-<run id>   marks a run that did not continue
    closed/<day>/<closed>-<digest>-<run id>                  lets expiry list only expired days
    started/<day>/<minute>/<started>-<run id>-<digest>-<bloom>   orders the runs for a listing

From format 2, all that follows the record is one Zstandard frame.
<bloom> is a Bloom filter of the run's indexes and attribute values, so a listing reads few runs.
"""

import asyncio
import contextlib
import os
import re
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterable
from compression import zstd
from functools import partial
from hashlib import sha256
from itertools import batched, islice
from pathlib import PurePosixPath
from tempfile import NamedTemporaryFile
from typing import IO

import msgspec

from perdure.shared.errors import WorkflowNotFound
from perdure.shared.protocol import keys
from perdure.shared.protocol.attributes import encode_sort_key
from perdure.shared.protocol.events import AnyEvent
from perdure.shared.protocol.search_indexes import build_value_term
from perdure.shared.protocol.state import Run, decode_run
from perdure.shared.storage.object_storage import ObjectStorage

MINUTE_MS = 60_000
DAY_MS = 86_400_000
MAX_CONCURRENT_READS = 16
LENGTH_PREFIX_BYTES = 8
RUN_READ_BYTES = 64 * 1024  # by default, reading a run's record from S3 would fetch 50 MiB
# The window spans several payloads of the default size limit, so a repeated one is stored once.
COMPRESSION_OPTIONS: dict[int, int] = {
    zstd.CompressionParameter.compression_level: 1,
    zstd.CompressionParameter.enable_long_distance_matching: True,
    zstd.CompressionParameter.window_log: 23,
}

_decode_page = msgspec.msgpack.Decoder[list[AnyEvent]](list[AnyEvent]).decode
# A page of events, or a log's key with the index of the page's first entry and its entries.
type _Block = list[msgspec.Raw] | dict[str, tuple[int, list[bytes]]]
_decode_block = msgspec.msgpack.Decoder[_Block](_Block).decode


def _compute_digest(workflow_id: str) -> str:
    return sha256(workflow_id.encode()).hexdigest()


def _compute_bloom_filter(index_keys: Iterable[str]) -> int:
    bits = {byte % 128 for key in index_keys for byte in sha256(key.encode()).digest()[:4]}
    return sum(1 << bit for bit in bits)


def _write_block(file: IO[bytes] | zstd.ZstdFile, value: object) -> None:
    block = msgspec.msgpack.encode(value)
    file.write(len(block).to_bytes(LENGTH_PREFIX_BYTES) + block)


def _read_block(file: IO[bytes] | zstd.ZstdFile) -> bytes:
    return file.read(int.from_bytes(file.read(LENGTH_PREFIX_BYTES)))


def _open_pages(file: IO[bytes]) -> IO[bytes] | zstd.ZstdFile:
    """Skips the run's record. In format 1 a length follows it, whose first byte is zero."""
    _read_block(file)
    is_compressed = file.read(1) != b"\0"
    file.seek(-1, os.SEEK_CUR)
    return zstd.ZstdFile(file) if is_compressed else file


class Archive(ObjectStorage):
    def __init__(self, url: str, namespace: str) -> None:
        super().__init__("PERDURE_ARCHIVE_URL", url, namespace)

    async def find_run(self, workflow_id: str, run_id: str | None = None) -> Run | None:
        """Without `run_id`, finds the latest run that did not continue as new."""
        return await self._run_lookup(self._read_run, _compute_digest(workflow_id), run_id)

    async def list_runs(self, workflow_id: str) -> list[Run]:
        directory = self._get_directory(_compute_digest(workflow_id))
        run_ids = await self._run_in_thread(self._list_names, directory)
        return [run for run_id in run_ids if (run := await self.find_run(workflow_id, run_id))]

    async def iter_history_pages(
        self, run: Run, first_id: int, last_id: int
    ) -> AsyncGenerator[list[AnyEvent]]:
        with await self._run_in_thread(self._open_run_file, run) as file:
            pages = await self._run_in_thread(_open_pages, file)
            while first_id <= last_id:
                page = await self._run_in_thread(lambda: _decode_page(_read_block(pages)))
                if events := [event for event in page if first_id <= event.id <= last_id]:
                    first_id = events[-1].id + 1
                    yield events

    async def iter_log_pages(
        self, run: Run, key: str, start: int, stop: int
    ) -> AsyncGenerator[list[bytes]]:
        """Yields the entries `[start:stop]` of one of `run.list_stream_logs()`."""
        with await self._run_in_thread(self._open_run_file, run) as file:
            pages = await self._run_in_thread(_open_pages, file)
            while start < stop:
                block = await self._run_in_thread(lambda: _decode_block(_read_block(pages)))
                if isinstance(block, dict) and key in block:
                    first_index, entries = block[key]
                    if entries := entries[start - first_index : stop - first_index]:
                        start += len(entries)
                        yield entries

    async def put(
        self,
        run: Run,
        pages: AsyncIterator[list[AnyEvent]],
        logs: Iterable[tuple[str, AsyncIterable[list[bytes]]]] = (),
        *,
        compress: bool = True,
    ) -> bool:
        """Archives `run` atomically. Returns False, and keeps nothing, if `pages` is incomplete.

        `logs` has the key and the pages of each log of its streams.
        """
        event_count = 0
        # Closing a remote file uploads it, even after an error, so the file is assembled locally.
        with NamedTemporaryFile(prefix="perdure-archive-") as file:
            _write_block(file, run)
            with (
                zstd.open(file, "wb", options=COMPRESSION_OPTIONS)
                if compress
                else contextlib.nullcontext(file)
            ) as output:
                async for page in pages:
                    event_count += len(page)
                    _write_block(output, page)
                for key, log_pages in logs:
                    first_index = 0
                    async for entries in log_pages:
                        _write_block(output, {key: (first_index, entries)})
                        first_index += len(entries)
            file.flush()
            if event_count == run.last_event_id:
                await self._run_in_thread(self._publish, file.name, run)
        return event_count == run.last_event_id

    async def remove(self, run: Run) -> None:
        path, closed_path, *marker_paths = self._build_paths(run)
        await self._run_in_thread(self._delete_files, [*marker_paths, path, closed_path])

    async def iter_closed_before(self, time_ms: int) -> AsyncIterator[Run]:
        """Yields the runs in order of close time."""
        for day in await self._run_in_thread(self._list_names, f"{self._root}/closed"):
            if int(day) * DAY_MS >= time_ms:
                return
            for name in await self._run_in_thread(self._list_names, f"{self._root}/closed/{day}"):
                closed_ms, digest, run_id = name.split("-")
                if int(closed_ms) >= time_ms:
                    return
                if run := await self._run_in_thread(self._read_run, digest, run_id):
                    yield run

    async def iter_newest_runs(
        self, clauses: list[list[str]], above: bytes, below: bytes
    ) -> AsyncGenerator[Run]:
        """Yields the runs in the bounds whose Bloom filter has a term of each clause."""
        clause_masks = [[_compute_bloom_filter([key]) for key in clause] for clause in clauses]
        async for names in self._iter_started_names(above, below):
            candidates = []
            for started_ms, run_id, digest, bloom in (name.split("-") for name in names):
                bits = int(bloom, 16)
                if above < keys.encode_run_entry(int(started_ms), run_id, "") < below and all(
                    any(mask & bits == mask for mask in masks) for masks in clause_masks
                ):
                    candidates.append((digest, run_id))
            for batch in batched(candidates, MAX_CONCURRENT_READS, strict=False):
                reads = (self._run_lookup(self._read_run, *candidate) for candidate in batch)
                for run in filter(None, await asyncio.gather(*reads)):
                    yield run

    async def add_to_listing(self, run: Run) -> None:
        """For a run that release 0.1.0 archived."""
        await self._run_in_thread(self._create_empty_file, self._build_paths(run)[2])

    async def _iter_started_names(self, above: bytes, below: bytes) -> AsyncIterator[list[str]]:
        """Yields names in descending order. Sparse minutes are listed concurrently."""

        async def list_periods(directory: str, period_ms: int) -> list[str]:
            return [
                f"{directory}/{name}"
                for name in reversed(await self._run_lookup(self._list_names, directory))
                if keys.encode_time_prefix((int(name) + 1) * period_ms) > above
                and keys.encode_time_prefix(int(name) * period_ms) < below
            ]

        read_count = 1
        for day_directory in await list_periods(f"{self._root}/started", DAY_MS):
            minute_directories = iter(await list_periods(day_directory, MINUTE_MS))
            while directories := list(islice(minute_directories, read_count)):
                reads = (self._run_in_thread(self._list_names, path) for path in directories)
                names = [name for page in await asyncio.gather(*reads) for name in reversed(page)]
                read_count = min(2 * read_count, MAX_CONCURRENT_READS) if len(names) < 1_000 else 1
                yield names

    def _get_directory(self, digest: str) -> str:
        return f"{self._root}/runs/{digest[:2]}/{digest[2:]}"

    def _build_paths(self, run: Run) -> list[str]:
        digest, day = _compute_digest(run.workflow_id), run.closed_ms // DAY_MS
        minute = f"{run.started_ms // DAY_MS:08}/{run.started_ms // MINUTE_MS:010}"
        terms = (build_value_term(name, encode_sort_key(v)) for name, v in run.workflow.attributes)
        bloom = _compute_bloom_filter([*run.list_index_keys(), *terms])
        paths = [
            f"{self._get_directory(digest)}/{run.run_id}",
            f"{self._root}/closed/{day:08}/{run.closed_ms:015}-{digest}-{run.run_id}",
            f"{self._root}/started/{minute}/{run.started_ms:015}-{run.run_id}-{digest}-{bloom:x}",
        ]
        if run.continued_as is None:
            paths.append(f"{self._get_directory(digest)}/ends/{run.started_ms:015}-{run.run_id}")
        return paths

    def _open_run_file(self, run: Run) -> IO[bytes]:
        try:
            file: IO[bytes] = self._filesystem.open(self._build_paths(run)[0], "rb")
        except FileNotFoundError:
            message = f"workflow {run.workflow_id!r} was deleted while it was read"
            raise WorkflowNotFound(message) from None
        return file

    def _read_run(self, digest: str, run_id: str | None) -> Run | None:
        directory = self._get_directory(digest)
        if run_id is None and (end_names := self._list_names(f"{directory}/ends")):
            run_id = end_names[-1].partition("-")[2]
        if run_id is None or not run_id.isalnum():  # prevents path traversal
            return None
        try:
            with self._filesystem.open(f"{directory}/{run_id}", "rb", RUN_READ_BYTES) as file:
                return decode_run(_read_block(file))
        except FileNotFoundError, IsADirectoryError:
            return None

    def _list_names(self, directory: str) -> list[str]:
        try:
            if self._is_object_store:
                # For a missing directory, s3fs's `ls` lists the parent, which grows without bound.
                self._filesystem.info(directory)
            paths = self._filesystem.ls(directory, detail=False)
        except FileNotFoundError:
            return []
        names = (path.rpartition("/")[2] for path in paths)
        return sorted(name for name in names if re.fullmatch("[0-9a-f-]+", name))

    def _create_empty_file(self, path: str) -> None:
        self._create_directory(path.rpartition("/")[0])
        self._filesystem.pipe_file(path, b"")

    def _publish(self, local_path: str, run: Run) -> None:
        path, *index_paths = self._build_paths(run)
        self._create_directory(path.rpartition("/")[0])
        self._write_atomically(path, partial(self._filesystem.put_file, local_path))
        for index_path in index_paths:
            self._create_empty_file(index_path)
        # The store's copy is deleted next, so the parent directories must be durable too.
        index_directories = (parent for p in index_paths for parent in PurePosixPath(p).parents[:2])
        self._flush_to_disk(*map(str, [*PurePosixPath(path).parents[:4], *index_directories]))

    def _delete_files(self, paths: list[str]) -> None:
        for path in paths:
            with contextlib.suppress(FileNotFoundError):
                self._filesystem.rm_file(path)
            if self._is_local:
                with contextlib.suppress(OSError):  # the directory is not empty
                    os.rmdir(path.rpartition("/")[0])
