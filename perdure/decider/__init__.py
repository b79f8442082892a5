"""The decider role, which runs workflow code to turn histories into decisions.

Each subpackage imports only those after it: `api`, `replay`, `guard`, `event_loop`.
"""

from perdure.decider.service import Decider

__all__ = ["Decider"]
