"""Wires the roles to a backend: Redis and RabbitMQ, or one embedded SQLite file."""

from perdure.engine.clients import connect, connect_sync
from perdure.engine.embedded_engine import embedded
from perdure.engine.node import run_node

__all__ = ["connect", "connect_sync", "embedded", "run_node"]
