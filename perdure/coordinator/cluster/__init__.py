"""Shard ownership, and the registry of live deciders and workers."""
