"""The command line. A command's module is imported only when that command is used."""

from importlib import import_module

import click

from perdure.cli.base import Group, create_setting_options

# Help section → command name → (module in this package that defines it, summary).
COMMANDS = {
    "Run the engine": {
        "run": ("run", "Run one workflow on the embedded engine."),
        "dev": ("role_commands", "Run every role and the console in one process."),
        "node": ("role_commands", "Run several roles in one process, on the services."),
        "coordinator": ("role_commands", "Run a coordinator service."),
        "decider": ("role_commands", "Run a decider service."),
        "worker": ("role_commands", "Run an activity worker service."),
        "serve": ("serve", "Serve the web console and the HTTP API."),
        "swf": ("swf", "Serve Amazon SWF's API."),
        "hash-seed": ("hash_seed", "Print the namespace's PYTHONHASHSEED."),
        "migrate": ("migrate", "Move a namespace to this release's stored format."),
        "copy": ("copy", "Copy a namespace from one store to another."),
    },
    "Start and control": {
        "start": ("workflow_commands", "Start a workflow."),
        "result": ("workflow_commands", "Wait for a workflow's result."),
        "signal": ("workflow_commands", "Send a signal."),
        "query": ("workflow_commands", "Send a query and print its result."),
        "update": ("workflow_commands", "Send an update and wait for its result."),
        "cancel": ("workflow_commands", "Request the cancellation of a workflow."),
        "terminate": ("workflow_commands", "Stop a workflow immediately."),
        "delete": ("workflow_commands", "Delete a closed workflow and its history."),
        "activity": ("workflow_commands", "Complete or fail an activity by its task token."),
        "graph": ("graph", "Check, run and inspect task graphs."),
        "schedule": ("schedule", "Start workflows on a schedule."),
    },
    "Repair": {
        "pause": ("repair", "Stop a workflow from starting new steps."),
        "resume": ("repair", "Resume a paused workflow."),
        "retry-now": ("repair", "Skip the backoff between attempts."),
        "retry": ("repair", "Run a failed workflow again from its failed step."),
        "fork": ("repair", "Start a new workflow from a prefix of a history."),
        "repair": ("repair", "Apply one action to every run that matches a filter."),
        "forget-replica": ("forget_replica", "Resume work without a lost Redis replica."),
    },
    "Inspect": {
        "list": ("listing", "List runs, newest first."),
        "count": ("listing", "Count the runs that match a filter."),
        "describe": ("describe", "Show a run's state and pending operations."),
        "history": ("history", "Show a run's events."),
        "watch": ("history", "Stream events as they are committed."),
        "stream": ("stream", "Print the items of a workflow's stream."),
        "workers": ("listing", "List live deciders and workers."),
        "builds": ("listing", "Show which builds open runs still need."),
        "queues": ("listing", "Show the backlog of tasks."),
        "check": ("check", "Replay open runs against new code before a deploy."),
        "doctor": ("doctor", "Diagnose the servers and suggest fixes."),
    },
}
_MODULES = {name: module for section in COMMANDS.values() for name, (module, _) in section.items()}


class LazyGroup(Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        values = vars(import_module(f"{__name__}.{_MODULES[cmd_name]}")).values()
        return {value.name: value for value in values if isinstance(value, click.Command)}[cmd_name]

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, _MODULES))
        for title, section in COMMANDS.items():
            rows = [(name.ljust(width), summary) for name, (_, summary) in section.items()]
            with formatter.section(title):
                formatter.write_dl(rows)


@click.group("perdure", cls=LazyGroup, params=create_setting_options(hidden=False))
@click.version_option(package_name="perdure")
def main() -> None:
    """Perdure, a durable workflow engine.

    Settings go before or after the command, or in the environment: --redis-url is
    PERDURE_REDIS_URL, and so on. With neither URL, commands use the embedded file.
    """
