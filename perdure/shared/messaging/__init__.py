"""Delivery of messages between roles: batching, routing and membership."""
