"""Runs the production roles on a virtual clock, under faults that a seed determines."""
