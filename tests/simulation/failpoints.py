"""The points in a commit or a send at which a fault can be injected into a node."""

from enum import Enum, auto


class Failpoint(Enum):
    # These three call the failpoint's action, which crashes or pauses the node.
    BEFORE_COMMIT = auto()
    AFTER_COMMIT = auto()
    ON_SEND = auto()  # each send triggers it with a probability of 0.5

    WHILE_PUBLISHING = auto()  # becomes ON_SEND after the next commit
    LOST_REPLY = auto()  # the commit is applied, but the call raises StoreError
    LATE_REPLY = auto()  # the commit is applied, and its reply is delayed
    LATE_COMMIT = auto()  # the call raises StoreError, and the commit reaches the store later
