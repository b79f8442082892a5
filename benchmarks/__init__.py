"""Perdure's benchmarks. Each module here is a suite: `python -m benchmarks NAME --help`."""
