"""The entry point of the command line. It runs before the imports that dominate a short command."""

import atexit
import gc
import os
import sys

from perdure.shared import restart
from perdure.shared.restart import ORIGINAL_SEED_VARIABLE, SEED_VARIABLE, choose_initial_seed

FIRST_COLLECTION_THRESHOLD = 300_000  # more objects than the imports create
SEED_QUERY = "SELECT value FROM fields WHERE namespace = ? AND shard = -1 AND key = 'hash-seed'"


def main() -> None:
    is_run = sys.argv[1:2] == ["run"] or sys.argv[1:3] == ["graph", "run"]
    if is_run and ORIGINAL_SEED_VARIABLE not in os.environ and restart.is_restartable():
        seed = _guess_embedded_seed()
        if seed != os.environ.get(SEED_VARIABLE):
            restart.restart_process(seed)
    _defer_first_collection()
    atexit.register(gc.freeze)  # Garbage collection at exit takes a quarter of a short command.
    from perdure.cli import main as run_command

    run_command(prog_name="perdure")


def _guess_embedded_seed() -> str:
    """`restart_with_hash_seed` verifies the guess, so a wrong one costs only a second restart."""
    import sqlite3
    from contextlib import closing, suppress

    path = os.path.expanduser(_read_setting("db", "perdure.db"))
    if os.path.isfile(path):
        with suppress(sqlite3.Error, ValueError), closing(sqlite3.connect(path, timeout=0)) as db:
            for [seed] in db.execute(SEED_QUERY, [_read_setting("namespace", "default")]):
                return choose_initial_seed(seed.decode())
    return choose_initial_seed(os.environ.get(SEED_VARIABLE, ""))


def _read_setting(name: str, default: str) -> str:
    words = [word for argument in sys.argv for word in argument.split("=", 1)]
    if f"--{name}" in words[:-1]:
        return words[words.index(f"--{name}") + 1]
    return os.environ.get(f"PERDURE_{name.upper()}") or default


def _defer_first_collection() -> None:
    """Imports create many objects and almost no garbage. Later collections are as usual."""
    default_threshold = gc.get_threshold()[0]

    def restore_threshold(_phase: str, _info: object) -> None:
        gc.callbacks.remove(restore_threshold)
        if gc.get_threshold()[0] == FIRST_COLLECTION_THRESHOLD:  # unless the app has set its own
            gc.set_threshold(default_threshold)

    gc.callbacks.append(restore_threshold)
    gc.set_threshold(FIRST_COLLECTION_THRESHOLD)
