from tests.integration.console.test_api import get_ids, get_json, post_json


async def test_runs_are_found_counted_and_repaired_by_attributes(http):
    attributes = {"customer": "c-42", "amount": 19.9, "due": {"datetime": "2030-01-31T09:00Z"}}
    await post_json(http, "runs", workflow="Cart", id="order-1", attributes=attributes)
    await post_json(http, "runs", workflow="Cart", id="order-2", attributes={"amount": 5})
    page = await get_json(http, "runs", where="amount > 10 and due >= '2030-01-31'")
    assert [run["attributes"] for run in page["runs"]] == [
        attributes | {"due": "2030-01-31T09:00:00Z"}
    ]
    page = await get_json(http, "runs", id_contains="r-1")
    assert (get_ids(page), page["scanned_count"], page["scanned_to"]) == (["order-1"], 2, None)
    assert await get_json(http, "count", id_prefix="order-") == {"count": 2}
    plan = await post_json(http, "repairs", action="pause", dry_run=True, where="amount == 5")
    assert [result["id"] for result in plan["repairs"]] == ["order-2"]

    response = await http.get("api/count", params={"where": "name == 'é' and > 1"})
    body = response.json()
    assert (response.status_code, body["error"], body["position"]) == (400, "InvalidExpression", 16)
