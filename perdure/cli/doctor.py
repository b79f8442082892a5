"""`perdure doctor`, which prints diagnostics."""

import click

from perdure.cli.base import command, json_option, load_settings
from perdure.cli.output import escape_text, print_json

STATUS_COLORS = {"ok": "green", "warning": "yellow", "problem": "red"}


@command("doctor", log_level="ERROR")
@json_option
async def print_diagnostics(as_json: bool) -> None:
    """Check the servers, their settings and the roles, and suggest fixes.

    Exits with status 1 if there is a problem. Warnings do not affect the exit status.
    """
    from perdure.telemetry.diagnostics import run_diagnostics

    results = []
    async for result in run_diagnostics(load_settings()):
        results.append(result)
        if not as_json:
            status = click.style(f"{result.status:<8}", fg=STATUS_COLORS[result.status])
            click.echo(f"{status} {result.check:<11} {escape_text(result.message)}")
            if result.fix:
                click.echo(f"{'':<21}fix: {escape_text(result.fix)}")
    if as_json:
        print_json(results)
    if any(result.status == "problem" for result in results):
        raise click.exceptions.Exit(1)
