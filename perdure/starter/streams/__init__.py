"""Reads the streams of workflows."""
