from tests.unit.telemetry.support import find_problems


async def test_doctor_creates_no_file_and_reports_an_invalid_one(tmp_path):
    path = tmp_path / "perdure.db"
    assert (await find_problems(db=str(path)))["file"].status == "warning"
    assert not list(tmp_path.iterdir())
    path.write_text("not a database, though it is long enough to have a header")
    assert (await find_problems(db=str(path)))["file"].status == "problem"
