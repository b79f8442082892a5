"""Sends a client's requests to the coordinators, and converts their replies."""
