"""Keeps a forked child from holding this process's locks and sockets after this process exits."""

import os
from collections.abc import Callable
from functools import cache, partial

_descriptors: set[int] = set()


def close_on_fork(descriptor: int) -> Callable[[], None]:
    """Returns a function that undoes this, which must be called before `descriptor` is closed."""
    _register_fork_handler()
    _descriptors.add(descriptor)
    return partial(_descriptors.discard, descriptor)


def _close_descriptors() -> None:
    """Redirects them to the null device, since the child's objects may still use their numbers."""
    while _descriptors:
        null_descriptor = os.open(os.devnull, os.O_RDWR)
        os.dup2(null_descriptor, _descriptors.pop(), inheritable=False)
        os.close(null_descriptor)


@cache
def _register_fork_handler() -> None:
    os.register_at_fork(after_in_child=_close_descriptors)
