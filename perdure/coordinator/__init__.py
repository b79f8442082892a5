"""The only writer of history. It runs no user code.

Each subpackage imports only those after it in this list: matching, rules, state, cluster.
"""

from perdure.coordinator.service import Coordinator

__all__ = ["Coordinator"]
