from perdure.starter.visibility import listing


async def test_a_run_is_started_with_attributes_and_found_by_them(cli):
    due = 'due={"datetime": "2030-01-31T09:00+01:00"}'
    attributes = ["--attribute", "customer=c-42", "--attribute", "amount=19.90", "--attribute", due]
    await cli("start", "Counter", "--id", "order-1", *attributes)
    await cli("start", "Counter", "--id", "order-2")
    [run] = (await cli("list", "--where", "amount > 10 and due < '2030-02-01'", "--json")).json
    assert run["attributes"] == {"amount": 19.9, "customer": "c-42", "due": "2030-01-31T08:00:00Z"}
    assert 'customer = "c-42"' in (await cli("describe", "order-1")).stdout
    assert (await cli("count", "--id-prefix", "order-")).stdout == "2\n"
    assert (await cli("count", "--retrying")).stdout == "0\n"
    plan = (await cli("repair", "pause", "--id-contains", "r-2", "--dry-run", "--json")).json
    assert [result["id"] for result in plan] == ["order-2"]


async def test_bad_input_gets_a_one_line_error(cli):
    assert "at position 9 ('> 1')" in (await cli("list", "--where", "amount > > 1")).error_line
    assert "at position 0" in (await cli("repair", "pause", "--where", "", "--all")).error_line
    start = "start", "Counter", "--attribute"
    assert "attribute 'a' must be a string" in (await cli(*start, "a=[1]")).error_line
    assert "expected NAME=VALUE" in (await cli(*start, "a")).stderr


async def test_a_long_search_reports_its_progress(cli, client, monkeypatch):
    for number in range(300):
        await client.start("Counter", id=f"order-{number:03}")
    monkeypatch.setattr(listing, "MAX_PAGE_COST", 1)
    result = await cli("list", "--id-contains", "000")
    assert "order-000" in result.stdout
    assert "runs, back to 20" in result.stderr
