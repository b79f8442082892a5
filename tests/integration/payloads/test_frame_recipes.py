"""The recipes of docs/pandas.md, under replay."""

import subprocess
import sys

from tests.integration.docs.pages import load_page

PROGRAM = """
import asyncio
import numpy.typing as npt
import pandas as pd, numpy as np, pyarrow as pa
import perdure
from frames import drop_refunds, encode_frame
from perdure import workflow

@workflow.define
class Pipeline:
    async def run(self, orders: pd.DataFrame, weights: npt.NDArray[np.float32]) -> list:
        self.sales = await drop_refunds(await drop_refunds(orders))
        self.is_done = False
        await workflow.wait_until(lambda: self.is_done)
        return [self.sales, weights]

    @workflow.signal
    def finish(self) -> None:
        self.is_done = True

    @workflow.query
    def get_sales(self) -> pd.DataFrame:
        return self.sales

async def main():
    orders = pd.DataFrame({"cents": [5, -5, 7], "note": ["a", "b", None]})
    weights = np.array([[1.5, np.nan]], dtype=np.float32)
    assert pa.__version__.encode() not in encode_frame(orders)
    async with perdure.embedded(Pipeline, drop_refunds) as client:
        handle = await client.start(Pipeline, orders, weights, id="p")
        async for change in handle.watch():
            if change.event.type == "DecisionTaskCompleted" and change.event.id > 12:
                break
    async with perdure.embedded(Pipeline, drop_refunds) as client:
        handle = client.handle("p")
        pd.testing.assert_frame_equal(await handle.query(Pipeline.get_sales), orders.iloc[[0, 2]])
        await handle.signal(Pipeline.finish)
        np.testing.assert_array_equal((await handle.result())[1], weights, strict=True)

asyncio.run(main())
"""


def test_frames_and_arrays_survive_a_replay(tmp_path):
    (tmp_path / "frames.py").write_text(next(load_page("pandas").steps))
    (tmp_path / "program.py").write_text(PROGRAM)
    subprocess.run([sys.executable, "program.py"], cwd=tmp_path, check=True, timeout=60)
