"""The contract tests that every `Store` implementation must pass."""

import asyncio
import contextlib
import uuid
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from random import Random

import pytest
import pytest_asyncio

from perdure.shared.store import CATALOG_SHARD, Commit, Scan, Store, StoredKey

type OpenStore = Callable[[str], Awaitable[Store]]

SIMILAR_TEXTS = ["a", "A", "a\0", "a\0b", "1", "1.0"]  # equal under some collation or type coercion
EDGE_CASE_TEXTS = [*SIMILAR_TEXTS, "{1}", "}{:*?[", "雪 🧊", "'\"\\\r\n", "x" * 4000]
EDGE_CASE_BYTES = [b"", b"\0", b"1", b"-", b"+", b"(", b"\xff\xfe", bytes(range(256))]


@pytest.mark.asyncio
class StoreContract:
    """Subclass it as `Test...`, with an `open_store` fixture.

    That fixture returns an async function that takes a namespace and returns an open store.
    """

    @pytest_asyncio.fixture
    async def open_empty(self, open_store: OpenStore) -> AsyncIterator[OpenStore]:
        prefix = f"contract-{uuid.uuid4().hex[:12]}"
        async with contextlib.AsyncExitStack() as cleanup:

            async def open_empty(namespace: str) -> Store:
                store = await open_store(prefix + namespace)
                cleanup.push_async_callback(store.close)
                return store

            yield open_empty

    @pytest_asyncio.fixture
    async def store(self, open_empty: OpenStore) -> Store:
        return await open_empty("")

    async def test_a_new_store_is_empty(self, store: Store) -> None:
        assert await store.fences(3) == [b"", b"", b""]
        assert await store.tables([(0, "table")]) == [{}]
        assert await store.fields([(0, "table", "name")]) == [None]
        assert await store.logs([(0, "log", 0, 10)]) == [[]]
        assert await store.scan([Scan(0, "index", 10)]) == [[]]
        assert await store.catalog("catalog") == {}
        assert await store.nearly_full() is None

    async def test_an_empty_batch_has_an_empty_result(self, store: Store) -> None:
        for call in store.commit, store.tables, store.fields, store.logs, store.scan:
            assert await call([]) == []

    async def test_a_fence_mismatch_rejects_only_that_shards_commit(self, store: Store) -> None:
        await store.commit([Commit(shard, b"", b"\0\xff") for shard in range(3)])
        commits = [
            Commit(
                shard,
                expected,
                b"next",
                appends=[("log", 0, [b"entry"])],
                puts=[("table", "name", b"value")],
                index_adds=[("index", b"entry")],
            )
            for shard, expected in enumerate([b"", b"\0\xff", b"\0", b"\0\xff"])
        ]
        assert await store.commit(commits) == [False, True, False, False]
        assert await store.fences(4) == [b"\0\xff", b"next", b"\0\xff", b""]
        shards = range(4)
        logs = await store.logs([(shard, "log", 0, 9) for shard in shards])
        assert logs == [[], [b"entry"], [], []]
        tables = await store.tables([(shard, "table") for shard in shards])
        assert tables == [{}, {"name": b"value"}, {}, {}]
        indexes = await store.scan([Scan(shard, "index", 9) for shard in shards])
        assert indexes == [[], [b"entry"], [], []]

    async def test_exactly_one_concurrent_writer_succeeds(self, store: Store) -> None:
        commits = [store.commit([Commit(0, b"", b"%d" % writer)]) for writer in range(40)]
        matches = [matched for [matched] in await asyncio.gather(*commits)]
        assert matches.count(True) == 1
        assert await store.fences(1) == [b"%d" % matches.index(True)]
        swaps = [store.swap("catalog", "name", None, b"%d" % writer) for writer in range(40)]
        assert (await asyncio.gather(*swaps)).count(True) == 1

    async def test_removals_apply_before_additions(self, store: Store) -> None:
        for expected, fence, length in (b"", b"1", 0), (b"1", b"2", 1):
            commit = Commit(
                0,
                expected,
                fence,
                drops=[("log", length)],
                appends=[("log", 0, [fence])],
                removes=[("table", "name")],
                puts=[("table", "name", b"overwritten"), ("table", "name", fence)],
                index_removes=[("index", b"entry")],
                index_adds=[("index", b"entry"), ("index", b"entry")],
            )
            assert await store.commit([commit]) == [True]
        assert await store.logs([(0, "log", 0, 9)]) == [[b"2"]]
        assert await store.tables([(0, "table")]) == [{"name": b"2"}]
        assert await store.scan([Scan(0, "index", 9)]) == [[b"entry"]]

    async def test_a_truncation_precedes_the_appends(self, store: Store) -> None:
        if not getattr(store, "truncates_logs", False):
            pytest.skip("the store does not have truncates_logs = True")
        for fence, length in (b"", 0), (b"1", 2):
            appends = [(key, length, [b"a", b"b"]) for key in ("one", "two")]
            await store.commit([Commit(0, fence, b"1", appends=appends)])
        truncations = [("one", 2), ("two", 0), ("absent", 0)]
        commit = Commit(0, b"1", b"2", appends=[("one", 2, [b"c"])], truncations=truncations)
        assert await store.commit([commit]) == [True]
        assert await store.logs([(0, "one", 0, 9), (0, "two", 0, 9)]) == [[b"a", b"b", b"c"], []]

    async def test_any_text_is_a_key_and_any_bytes_a_value(self, store: Store) -> None:
        table = dict(zip(EDGE_CASE_TEXTS, EDGE_CASE_BYTES * 2, strict=False))
        commit = Commit(5, b"", b"1")
        for text in EDGE_CASE_TEXTS:
            commit.appends.append((f"log:{text}", 0, EDGE_CASE_BYTES))
            commit.puts += [(f"table:{text}", name, value) for name, value in table.items()]
            commit.index_adds += [(f"index:{text}", entry) for entry in EDGE_CASE_BYTES]
        assert await store.commit([commit]) == [True]
        for text, value in table.items():
            assert await store.logs([(5, f"log:{text}", 0, 99)]) == [EDGE_CASE_BYTES]
            assert await store.tables([(5, f"table:{text}")]) == [table]
            assert await store.fields([(5, f"table:{text}", text)]) == [value]
            assert await store.scan([Scan(5, f"index:{text}", 99)]) == [sorted(EDGE_CASE_BYTES)]

    async def test_long_keys_and_entries_can_differ_in_the_last_byte(self, store: Store) -> None:
        prefix = Random(0).randbytes(2_000).hex()  # incompressible, and too long for a B-tree
        texts = [prefix + suffix for suffix in ("", *"abcdefgh")]
        entries = [text.encode() for text in texts]
        puts = [(key, name, key[-1:].encode()) for key in texts for name in texts]
        index = [("index", entry) for entry in entries]
        await store.commit([Commit(0, b"", b"1", puts=puts, index_adds=index)])
        removes = [(texts[1], texts[0])]
        await store.commit([Commit(0, b"1", b"2", removes=removes, index_removes=index[:1])])
        assert await store.tables([(0, texts[1])]) == [dict.fromkeys(texts[1:], b"a")]
        scans = [Scan(0, "index", 3, entries[2], entries[7], order) for order in (False, True)]
        expected = [entries[3:6], entries[6:3:-1], entries[1:]]
        assert await store.scan([*scans, Scan(0, "index", 99)]) == expected

    async def test_iter_keys_yields_every_non_empty_key(self, open_empty: OpenStore) -> None:
        store, other_store = await open_empty("*"), await open_empty("*:other")
        await other_store.commit([Commit(0, b"", b"1", puts=[("other", "name", b"")])])
        texts = [*EDGE_CASE_TEXTS, "}:", *map(str, range(1_100))]
        commits = [Commit(shard, b"", b"1") for shard in (0, 11)]
        expected = {StoredKey("table", CATALOG_SHARD, "catalog")}
        for index, text in enumerate(dict.fromkeys(texts)):
            commit = commits[index % 2]
            log, table, ordered = f"log:{text}", f"table:{text}", f"index:{text}"
            commit.appends += [(log, 0, [b""]), (log, 1, [b""])]
            commit.puts += [(table, "a", b""), (table, "b", b"")]
            commit.index_adds += [(ordered, b"a"), (ordered, b"b")]
            expected.add(StoredKey("log", commit.shard, log))
            expected.add(StoredKey("table", commit.shard, table))
            expected.add(StoredKey("index", commit.shard, ordered))
        commits[0].puts.append(("emptied", "name", b""))
        await store.commit(commits)
        await store.commit([Commit(0, b"1", b"2", removes=[("emptied", "name")])])
        await store.swap("catalog", "name", None, b"")
        assert {key async for page in store.iter_keys() for key in page} == expected

    async def test_a_fence_can_be_reset_to_empty(self, store: Store) -> None:
        for expected, fence in (b"", b"1"), (b"1", b""), (b"", b"2"):
            assert await store.commit([Commit(0, expected, fence)]) == [True]
            assert await store.fences(1) == [fence]

    async def test_a_commit_can_be_large(self, store: Store) -> None:
        entries = [b"%06d" % number for number in range(10_001)]
        blob = Random(0).randbytes(5_000_000)
        puts = [("table", entry.decode(), entry) for entry in entries]
        index = [("index", entry) for entry in entries]
        appends = [("log", 0, entries), ("log", len(entries), [blob])]
        await store.commit([Commit(0, b"", b"1", appends=appends, puts=puts, index_adds=index)])
        pages = [(0, "log", 0, 20_000), (0, "log", 255, 1_025)]
        assert await store.logs(pages) == [[*entries, blob], entries[255:1_025]]
        assert await store.fields([(0, key, name) for key, name, _ in puts]) == entries
        assert await store.scan([Scan(0, "index", 20_000)]) == [entries]
        removes = [(key, name) for key, name, _ in puts]
        drops = [("log", len(entries) + 1)]
        await store.commit([Commit(0, b"1", b"2", drops, removes=removes, index_removes=index)])
        assert await store.logs(pages) == [[], []]
        assert await store.tables([(0, "table")]) == [{}]
        assert await store.scan([Scan(0, "index", 1)]) == [[]]

    async def test_large_and_small_entries_keep_their_order(self, store: Store) -> None:
        random = Random(0)
        logs = [[random.randbytes(9 if n % 97 else 20_000) for n in range(1_200)] for _ in range(3)]
        commits = [
            Commit(shard, fence, b"1", appends=[("one", 0, log[:500]), ("two", 0, log)])
            for shard, (fence, log) in enumerate(zip((b"", b"wrong", b""), logs, strict=True))
        ]
        assert await store.commit(commits) == [True, False, True]
        pages = [(shard, key, 0, 2_000) for shard in range(3) for key in ("one", "two")]
        assert await store.logs(pages) == [logs[0][:500], logs[0], [], [], logs[2][:500], logs[2]]

    async def test_swap_distinguishes_absent_from_empty(self, store: Store) -> None:
        assert not await store.swap("catalog", "name", b"", b"x")
        assert await store.swap("catalog", "name", None, b"")
        assert not await store.swap("catalog", "name", None, b"x")
        assert await store.swap("catalog", "name", b"", b"\xff")
        assert await store.swap("catalog", "雪", None, b"other")
        assert not await store.swap("catalog", "name", b"x", None)
        assert await store.catalog("catalog") == {"name": b"\xff", "雪": b"other"}
        assert await store.tables([(0, "catalog")]) == [{}]
        assert await store.swap("catalog", "name", b"\xff", None)
        assert await store.catalog("catalog") == {"雪": b"other"}

    async def test_namespaces_are_isolated(self, open_empty: OpenStore) -> None:
        names = ["", ":", "%3A", ":{0}:x", "{", "{}", "{a}", "*", "é", "e\u0301", "\0"]
        stores = {name.encode(): await open_empty(name) for name in names}
        # Without escaping, "table" in namespace ":{0}:x" collides with "x:{0}:table" in "".
        keys = ["table", "x:{0}:table"]
        for value, store in stores.items():
            puts = [(key, "name", value + key.encode()) for key in keys]
            commits = [Commit(shard, b"", b"1", puts=puts) for shard in range(2)]
            assert await store.commit(commits) == [True, True]
            assert await store.swap("catalog", "name", None, value)
        for value, store in stores.items():
            values = await store.fields([(0, key, "name") for key in keys])
            assert values == [value + key.encode() for key in keys]
            assert await store.catalog("catalog") == {"name": value}

    async def test_random_commits_match_the_model(self, store: Store) -> None:
        random, model = Random(1), _StoreModel()
        for step in range(60):
            shards = random.sample(range(model.SHARD_COUNT), random.randint(1, model.SHARD_COUNT))
            commits = [model.generate_commit(shard, b"%d" % step, random) for shard in shards]
            assert all(await store.commit(commits))
            await model.assert_matches(store, random)


class _StoreModel:
    """The expected contents of a store, in plain collections."""

    SHARD_COUNT = 4
    ENTRIES = (b"a", b"a\0", b"ab", b"b", b"c", b"\x80", b"\xff")

    def __init__(self) -> None:
        self.fences = [b""] * self.SHARD_COUNT
        self.logs: dict[int, list[bytes]] = defaultdict(list)
        self.tables: dict[int, dict[str, bytes]] = defaultdict(dict)
        self.indexes: dict[int, set[bytes]] = defaultdict(set)

    def generate_commit(self, shard: int, fence: bytes, random: Random) -> Commit:
        commit = Commit(shard, self.fences[shard], fence)
        self.fences[shard] = fence
        log, table, index = self.logs[shard], self.tables[shard], self.indexes[shard]
        if random.random() < 0.1:
            commit.drops.append(("log", len(log)))
            log.clear()
        entries = [random.randbytes(3) for _ in range(random.randrange(5))]
        commit.appends.append(("log", len(log), entries))
        log += entries
        for name in random.sample("abcde", random.randrange(3)):
            commit.removes.append(("table", name))
            table.pop(name, None)
        for name in random.sample("abcde", random.randrange(3)):
            table[name] = random.randbytes(3)
            commit.puts.append(("table", name, table[name]))
        commit.index_removes = [("index", entry) for entry in random.sample(self.ENTRIES, 1)]
        commit.index_adds = [("index", entry) for entry in random.sample(self.ENTRIES, 2)]
        index -= {entry for _, entry in commit.index_removes}
        index |= {entry for _, entry in commit.index_adds}
        return commit

    async def assert_matches(self, store: Store, random: Random) -> None:
        shards = random.choices(range(self.SHARD_COUNT), k=6)
        assert await store.fences(self.SHARD_COUNT) == self.fences
        tables = await store.tables([(shard, "table") for shard in shards])
        assert tables == [self.tables[shard] for shard in shards]
        ranges = [(shard, "log", random.randrange(8), random.randrange(16)) for shard in shards]
        logs = await store.logs(ranges)
        assert logs == [self.logs[shard][start:stop] for shard, _, start, stop in ranges]
        scans = []
        for shard in shards:
            above, below = (random.choice([None, random.choice(self.ENTRIES)]) for _ in range(2))
            descending = random.random() < 0.5
            scans.append(Scan(shard, "index", random.randrange(6), above, below, descending))
        assert await store.scan(scans) == [self._scan_index(scan) for scan in scans]

    def _scan_index(self, scan: Scan) -> list[bytes]:
        return [
            entry
            for entry in sorted(self.indexes[scan.shard], reverse=scan.descending)
            if (scan.above is None or entry > scan.above)
            and (scan.below is None or entry < scan.below)
        ][: scan.limit]
