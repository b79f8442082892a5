"""Sends heartbeats and results to the coordinators."""
