"""Workloads of a client of release 2, while deciders and workers of either release are live."""

import asyncio
from contextlib import suppress

import perdure
from tests.support.checkers.invariants import Invariant
from tests.support.checkers.operation_log import OperationType, record_operation
from tests.support.checkers.workloads import RETRY_INTERVAL_S, expect_value, start_workflow
from tests.support.releases.release_2 import Ledger, Onboarding, Payment


async def run_ledger_workload(client, id, random):
    """Records the entry that each acknowledged value must add to the result."""

    def record_entry(entry):
        record_operation(OperationType.VALUE_ACKNOWLEDGED, id, entry)

    currency, notes = random.choice(("USD", "USD", "JPY")), random.choice(((), (), ("first",)))
    handle = await start_workflow(client, id, Ledger, Payment(1, currency), *notes)
    for entry in f"1 {currency}", *notes:
        record_entry(entry)
    for cents in range(2, random.randint(3, 8)):
        await asyncio.sleep(random.choice((0, 0.05, 0.5)))
        # These say that no live build can take the call, and that nothing was done.
        with suppress(
            perdure.SignalRejected,
            perdure.UpdateRejected,
            perdure.QueryFailed,
            perdure.WorkflowStuck,
        ):
            match random.choice(("USD", "JPY", "refund", "note", "fee")):
                case "refund":
                    await handle.signal(Ledger.refund, cents)
                    record_entry(f"-{cents} USD")
                case "note":
                    record_entry(await handle.update(Ledger.annotate, f"note {cents}"))
                case "fee":
                    record_entry(f"fee {await handle.query(Ledger.get_fee)}")
                case currency:
                    await handle.signal(Ledger.pay, Payment(cents, currency))
                    record_entry(f"{cents} {currency}")
    await _close_workflow(handle)


async def run_onboarding_workload(client, id, random):
    """The run must finish on the release that started it."""
    handle = await start_workflow(client, id, Onboarding)
    await asyncio.sleep(random.choice((0, 0.5, 3)))
    result = await _close_workflow(handle)
    builds = {event.build for event in await handle.history() if getattr(event, "build", None)}
    expect_value(id, {build[0] for build in builds}, {str(result)}, invariant=Invariant.LOSSLESS)


async def _close_workflow(handle):
    await handle.signal("close")
    while True:
        with suppress(perdure.WorkflowStuck):  # until a build that can replay it is live
            return await handle.result()
        await asyncio.sleep(RETRY_INTERVAL_S)


WORKLOADS = (run_ledger_workload, run_ledger_workload, run_onboarding_workload)
