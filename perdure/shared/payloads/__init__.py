"""Converts user values and exceptions to and from stored text."""
