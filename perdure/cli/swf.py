"""`perdure swf`, which serves Amazon SWF's API."""

import os

import click

from perdure.cli.base import command, get_setting_overrides, load_settings
from perdure.cli.parameters import PORT, host_option
from perdure.cli.signals import logger, wait_for_stop_signal
from perdure.shared.config.settings import Settings
from perdure.shared.errors import SettingsError

MISSING_EXTRA_MESSAGE = "the SWF endpoint needs the swf extra: pip install 'perdure[swf]'"
KEYS_HINT = "access keys: set PERDURE_SWF_KEYS to ACCESS_KEY_ID:SECRET"


@command("swf", log_level="INFO")
@host_option
@click.option("--port", type=PORT, default=8444, show_default=True)
@click.option(
    "--poll-seconds",
    type=click.FloatRange(0, 3_600),
    default=50,
    show_default=True,
    help="The long-poll timeout. Keep it below the clients' read timeout.",
)
async def serve_swf(host: str, port: int, poll_seconds: float) -> None:
    """Serve Amazon SWF's API, for existing deciders and workers.

    Any address but loopback requires PERDURE_SWF_KEYS, a comma-separated list of
    ACCESS_KEY_ID:SECRET. Without servers, pass the embedded file as --db; it is created if missing.
    """
    try:
        from perdure.engine.http_server import create_listener
        from perdure.swf.endpoint import serve_endpoint
        from perdure.swf.signatures import parse_access_keys
    except ModuleNotFoundError:
        raise SettingsError(MISSING_EXTRA_MESSAGE) from None
    from perdure.telemetry.setup import serve_monitoring

    settings = load_settings()
    keys = parse_access_keys(settings.swf_keys)
    with create_listener(host, port, has_secret=bool(keys), secret_name=KEYS_HINT) as listener:
        _require_explicit_store(settings)
        async with (
            serve_endpoint(settings, listener, keys, poll_seconds) as pollers,
            serve_monitoring(settings, [pollers]),
        ):
            url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
            await wait_for_stop_signal(f"SWF endpoint is ready at {url}")
    logger.info("stopped")


def _require_explicit_store(settings: Settings) -> None:
    """Stops an unconfigured container from accepting work into a file that is lost with it."""
    is_db_set = "db" in get_setting_overrides() or os.environ.get("PERDURE_DB", "").strip()
    if not (settings.uses_services or is_db_set or os.path.exists(settings.db)):
        raise SettingsError(
            f"{settings.db} does not exist; pass --db to create a file, "
            "or set PERDURE_REDIS_URL and PERDURE_AMQP_URL"
        )
