"""Restarts a command that runs workflow code under its namespace's hash seed.

The order of a set of strings depends on the seed, which Python reads only when it starts. With one
seed per namespace, every replay iterates in the recorded order. The seed is secret, because hash
randomization is what protects a process from keys that were chosen to collide.
"""

import os

import click
from msgspec.structs import replace

from perdure.cli.base import command, load_settings
from perdure.cli.signals import logger
from perdure.shared import restart
from perdure.shared.config.settings import Settings
from perdure.shared.hash_seed import load_hash_seed
from perdure.shared.restart import ORIGINAL_SEED_VARIABLE, SEED_VARIABLE, choose_initial_seed


async def restart_with_hash_seed(settings: Settings, *, create: bool = True) -> None:
    """Call it before loading an app or reading standard input, as the command starts again.

    Without `create`, it writes nothing, and does not restart if the namespace has no seed.
    """
    current_seed = os.environ.get(SEED_VARIABLE, "")
    if (user_seed := os.environ.pop(ORIGINAL_SEED_VARIABLE, None)) is None:
        user_seed = current_seed
    elif user_seed:
        os.environ[SEED_VARIABLE] = user_seed
    else:
        del os.environ[SEED_VARIABLE]  # so that subprocesses do not inherit it
    if not restart.is_restartable() or (settings.db == ":memory:" and not settings.uses_services):
        return
    seed = await load_hash_seed(settings, choose_initial_seed(current_seed) if create else None)
    if seed is not None and seed != current_seed:
        restart.restart_process(seed)
    if user_seed.isdecimal() and user_seed != current_seed:
        logger.warning("%s is ignored: namespace %s has its own", SEED_VARIABLE, settings.namespace)


async def restart_for_embedded_engine() -> None:
    """Uses the seed of the embedded file, even if the settings name the services."""
    await restart_with_hash_seed(replace(load_settings(), redis_url="", store_url="", amqp_url=""))


@command("hash-seed")
async def print_hash_seed() -> None:
    """Print the namespace's secret PYTHONHASHSEED, for a program that runs its own decider."""
    initial_seed = choose_initial_seed(os.environ.get(SEED_VARIABLE, ""))
    click.echo(await load_hash_seed(load_settings(), initial_seed))
