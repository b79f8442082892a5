"""Runs workflow code against a history, and collects its decisions."""
