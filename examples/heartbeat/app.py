"""A long activity that resumes from its last heartbeat. The first attempt fails halfway.

perdure run examples/heartbeat/app.py:export 10
"""

import time

from perdure import Retry, activity, workflow


@activity.define(heartbeat_timeout=30, retry=Retry(initial=0.1))
def copy_pages(pages: int) -> str:
    info = activity.info()
    first_page = info.last_heartbeat or 0
    for page in range(first_page, pages):
        if info.attempt == 1 and page == pages // 2:
            raise ConnectionError("the connection to the source was lost")
        time.sleep(0.02)  # simulates copying the page
        activity.heartbeat(page + 1, progress=(page + 1) / pages)
    return f"copied {pages} pages; attempt {info.attempt} resumed at page {first_page}"


@workflow.define
async def export(pages: int) -> str:
    return await copy_pages(pages)
