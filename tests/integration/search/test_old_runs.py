"""Runs that were stored without the search indexes are found before and after the migration."""

import sqlite3
from contextlib import closing

from perdure.shared.storage.store_reader import update_store_metadata
from perdure.starter.retention.migration import index_stored_runs
from tests.formats import app as formats_app
from tests.formats.test_formats import decompress_file, for_all_versions
from tests.integration.search import app
from tests.integration.search.test_lifecycle import list_ids
from tests.support.polling import wait_until


def read_search_entries(db):
    with closing(sqlite3.connect(db)) as connection:
        query = "SELECT key, entry FROM indexes WHERE key IN ('runs:id', 'runs:retrying')"
        return sorted(connection.execute(query))


@for_all_versions
async def test_released_formats_are_searchable_by_id(directory, embedded_engine, tmp_path):
    db = decompress_file(directory / "sqlite.db.gz", tmp_path / "perdure.db")
    async with embedded_engine(formats_app) as client:
        ids = await list_ids(client)
        has_indexes = directory.name not in ("v1", "v2")
        for expected_count in 0 if has_indexes else len(ids), 0:
            assert await list_ids(client, id_prefix="bil") == ["billed"]
            assert await list_ids(client, id_contains="ecline") == ["declined"]
            assert await client.count(where="amount > 0") == 0
            indexed_count = await index_stored_runs(client.session)
            assert indexed_count >= expected_count if expected_count else indexed_count == 0
        assert sum(key == "runs:id" for key, _ in read_search_entries(db)) >= len(ids)


async def test_the_migration_adds_the_entries_of_past_and_retrying_runs(embedded_engine):
    db = embedded_engine.settings["db"]
    async with embedded_engine(app) as client:
        for _ in range(2):
            await client.run(app.charge, 1, id="task", if_exists="rerun")
        await client.start(app.Payment, [1], id="healthy")
        await client.start(app.Payment, [2], id="retrying")
        await wait_until(lambda: client.count(retrying=True))
        await update_store_metadata(client.store, has_search_indexes=False)
    expected_entries = read_search_entries(db)
    with closing(sqlite3.connect(db)) as connection, connection:
        connection.execute("DELETE FROM indexes WHERE key IN ('runs:id', 'runs:retrying')")

    async with embedded_engine(app) as client:
        for expected_count in 4, 0:
            assert await list_ids(client, retrying=True) == ["retrying"]
            assert await client.count(retrying=True) == 1
            assert await client.count(id_prefix="ta") == 2
            assert await index_stored_runs(client.session) == expected_count
    assert read_search_entries(db) == expected_entries
