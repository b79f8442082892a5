"""Restarts the command line under a hash seed. It imports nothing that is slow to load."""

import os
import sys

SEED_VARIABLE = "PYTHONHASHSEED"
# Set only across a restart. It holds the user's value of `SEED_VARIABLE`, or "" for none.
ORIGINAL_SEED_VARIABLE = "_PERDURE_ORIGINAL_HASH_SEED"


def is_restartable() -> bool:
    """False if another program, such as a test, has called the command, or under `python -E`."""
    module = getattr(sys.modules["__main__"].__spec__, "name", None)
    program = os.path.basename(sys.argv[0])
    is_perdure = module == "perdure.__main__" if module else program == "perdure"
    return is_perdure and not sys.flags.ignore_environment


def restart_process(seed: str) -> None:
    variables = {SEED_VARIABLE: seed, ORIGINAL_SEED_VARIABLE: os.environ.get(SEED_VARIABLE, "")}
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | variables)


def choose_initial_seed(seed: str) -> str:
    """Returns `seed` if it is a number, and otherwise a random seed."""
    return seed if seed.isdecimal() else str(max(1, int.from_bytes(os.urandom(4))))
