"""What every command shares: settings, an event loop, and one-line error messages.

`perdure --help` loads this module, so anything slow to import is imported inside a function.
"""

import functools
import getpass
import os
import re
import sys
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import TYPE_CHECKING, Any

import click

from perdure.cli.output import escape_text

if TYPE_CHECKING:
    from perdure.shared.config.settings import Settings
    from perdure.starter import Client

type AsyncFunction = Callable[..., Coroutine[Any, Any, None]]
type CommandDecorator = Callable[[AsyncFunction], click.Command]

INTERRUPTED_EXIT_CODE = 130
OPTIONAL_METRICS_MODULE = "opentelemetry.metrics"
NEGATIVE_NUMBER = re.compile(r"-\d[\d.eE+-]*")
SETTING_FLAGS = {
    "--redis-url": ("URL", "Redis, which stores the services' state."),
    "--store-url": ("URL", "PostgreSQL or another store, in place of Redis."),
    "--amqp-url": ("URL", "RabbitMQ, which connects the services."),
    "--namespace": ("NAME", "Isolates deployments that share servers."),
    "--db": ("PATH", "The embedded file.  [default: perdure.db]"),
    "--token": ("TEXT", "An operator's secret for the console and HTTP API."),
    "--name": ("NAME", "This instance's name in history.  [default: the hostname]"),
    "--build-id": ("ID", "The name of this code's build.  [default: a hash of its source]"),
    "--shards": ("N", "The shard count of a new namespace."),
    "--accept-data-loss": (None, "Run on a store that could lose acknowledged writes."),
    "--payload-limit": ("BYTES", "The maximum size of a payload in the store."),
    "--codec": ("MODULE:NAME", "A payload codec, such as encryption."),
    "--blob-url": ("URL", "Blob storage for payloads over the limit."),
    "--archive-url": ("URL", "Archive storage for closed runs."),
    "--archive-after": ("DURATION", "Archive closed runs after this duration."),
    "--delete-after": ("DURATION", "Delete closed runs after this duration."),
    "--delete-if": ("MODULE:NAME", "Delete the closed runs that match this predicate."),
    "--telemetry-host": ("HOST", "The address for probes and metrics.  [default: 127.0.0.1]"),
    "--telemetry-port": ("N", "Serve probes and metrics on this port."),
    "--log-level": ("LEVEL", "DEBUG, INFO, WARNING or ERROR."),
    "--log-format": ("FORMAT", "text or json."),
}

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def get_setting_overrides() -> dict[str, Any]:
    """Returns the settings that were passed as flags, before or after the command name."""
    overrides: dict[str, Any] = click.get_current_context().meta.setdefault(__name__, {})
    return overrides


def create_setting_options(hidden: bool) -> list[click.Parameter]:
    def record_override(ctx: click.Context, option: click.Parameter, value: object) -> None:
        if value is not None and value is not False:
            get_setting_overrides()[option.name] = value

    return [
        click.Option(
            [flag],
            metavar=metavar,
            is_flag=metavar is None,
            help=help_text,
            hidden=hidden,
            expose_value=False,
            callback=record_override,
        )
        for flag, (metavar, help_text) in SETTING_FLAGS.items()
    ]


def load_settings() -> Settings:
    """Returns the running command's settings. Flags override environment variables."""
    from perdure.shared.config.settings import Settings

    return Settings.load(**get_setting_overrides())


def connect(*, store_only: bool = False) -> AbstractAsyncContextManager[Client]:
    """With `store_only`, the client can only read the store, and needs no broker."""
    from perdure.engine import connect
    from perdure.shared.hooks import actor_var

    settings = load_settings()
    actor_var.set(f"cli:{_get_user_name()}@{settings.name}")  # a token's name cannot have a colon
    if settings.uses_services and "db" in get_setting_overrides():
        raise click.ClickException("--db has no effect, because the services' URLs are set")
    if settings.redis_url:
        _import_redis_without_metrics()
    return _connect_to_store(settings) if store_only else connect(settings)


def _get_user_name() -> str:
    try:
        return escape_text(getpass.getuser())
    except OSError:  # in a container, the user id may have no name
        return str(os.getuid())


@asynccontextmanager
async def _connect_to_store(settings: Settings) -> AsyncIterator[Client]:
    from perdure.engine.backends import open_backend
    from perdure.engine.clients import open_client
    from perdure.shared.transport.hub import Hub
    from perdure.starter.rpc.rpc_client import RpcClient

    async with (
        open_backend(settings, on_demand=True) as backend,
        open_client(backend, RpcClient(Hub().connect(), backend.runtime)) as client,
    ):
        yield client


def _import_redis_without_metrics() -> None:
    """redis-py imports OpenTelemetry's metrics if it can, which takes as long as the rest."""
    modules: dict[str, Any] = sys.modules
    if OPTIONAL_METRICS_MODULE not in modules:
        modules[OPTIONAL_METRICS_MODULE] = None  # importing it then raises `ImportError`
        try:
            import redis  # noqa: F401
        finally:
            del modules[OPTIONAL_METRICS_MODULE]


class Command(click.Command):
    """Accepts negative numbers as arguments, and reports a usage error in one line."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        flags = {flag for param in self.get_params(ctx) for flag in param.opts}
        unknown = [arg for arg in args if re.match("-.", arg) and arg.split("=")[0] not in flags]
        # A negative number is an argument, but a mistyped option must not become one.
        ctx.ignore_unknown_options = all(map(NEGATIVE_NUMBER.fullmatch, unknown))
        try:
            return super().parse_args(ctx, args)
        except click.exceptions.NoArgsIsHelpError:
            raise
        except click.UsageError as error:
            raise click.UsageError(escape_text(error.format_message())) from None


class Group(Command, click.Group):
    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        try:
            return super().resolve_command(ctx, args)
        except click.NoSuchCommand:
            error = click.NoSuchCommand(args[0], possibilities=self.list_commands(ctx))
            raise click.UsageError(escape_text(error.format_message())) from None


def command(name: str, group: Group | None = None, log_level: str = "WARNING") -> CommandDecorator:
    """Turns an async function into a command. Put click's own decorators below this one."""

    def create_command(function: AsyncFunction) -> click.Command:
        @functools.wraps(function)
        def run_command(**arguments: Any) -> None:
            try:
                import uvloop

                from perdure.telemetry import logs, setup

                logs.configure_logging(load_settings(), default_level=log_level)
                setup.configure_tracing(f"perdure-{name}")
                uvloop.run(function(**arguments))
            except KeyboardInterrupt:
                raise click.exceptions.Exit(INTERRUPTED_EXIT_CODE) from None
            except _import_expected_errors() as error:
                raise _convert_error(error) from None

        epilog = "`perdure --help` lists the settings, which every command takes."
        new_command = (group or click).command(name, cls=Command, epilog=epilog)(run_command)
        own_flags = {flag for param in new_command.params for flag in param.opts}
        options = create_setting_options(hidden=True)
        new_command.params += [option for option in options if option.opts[0] not in own_flags]
        return new_command

    return create_command


def _import_expected_errors() -> tuple[type[Exception], ...]:
    """Returns the exception types that are reported without a traceback."""
    from perdure.shared.errors import Failure, PerdureError
    from perdure.shared.storage.store_reader import UnsupportedFormatError
    from perdure.shared.store import StoreError
    from perdure.shared.transport import TransportError

    backend_errors = StoreError, TransportError, UnsupportedFormatError
    return PerdureError, Failure, ValueError, TypeError, *backend_errors


def _convert_error(error: Exception) -> click.ClickException:
    import logging

    from perdure.shared.errors import WorkflowStuck

    logging.getLogger("perdure").debug("the command failed", exc_info=error)
    message = str(error).strip() or type(error).__name__
    return click.ClickException(escape_text(message, multiline=isinstance(error, WorkflowStuck)))
