"""Injects faults into real processes and servers, and checks the invariants afterwards."""
