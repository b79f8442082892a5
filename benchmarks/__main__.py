"""Runs one suite. A suite is a module of this package with a click command named `run_suite`."""

import importlib
import os
import pkgutil
import sys

import click

import benchmarks


class SuiteGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        modules = pkgutil.iter_modules(benchmarks.__path__)
        return [module.name for module in modules if not module.ispkg and module.name[0] != "_"]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = importlib.import_module(f"benchmarks.{cmd_name}").run_suite
        return command


def main() -> None:
    # Perdure is measured with default settings, and never against the developer's own servers.
    for name in [name for name in os.environ if name.startswith("PERDURE_")]:
        del os.environ[name]
    # An installed package has cached bytecode. Without it, start-up times would include compiling.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    arguments = sys.argv[1:]
    if not arguments or (arguments[0].startswith("-") and arguments[0] != "--help"):
        arguments.insert(0, "compare")
    SuiteGroup(help="Runs a benchmark suite. The default is compare.")(arguments)


if __name__ == "__main__":
    main()
