"""Workloads, a log of their operations, and a checker for each of the engine's invariants.

# Run any number of workloads, under any faults.
await random.choice(WORKLOADS)(client, "an-id", random)
# Once the engine is idle:
snapshot = await take_snapshot(store, operation_log.current.read())
assert not check_invariants(snapshot)
"""
