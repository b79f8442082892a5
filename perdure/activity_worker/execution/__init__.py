"""Runs one attempt of an activity in a task, a thread or a subprocess."""
