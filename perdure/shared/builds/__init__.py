"""Builds: how a process identifies its code, and what the namespace knows about each version."""
