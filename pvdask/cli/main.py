"""The `pvdask` command."""

import re
from importlib import import_module
from typing import Any

import click

from pvdask import __version__
from pvdask.cli.exits import run_command

_HOMES = {
    "fit": "fit",
    "predict": "predict",
    "similar": "similar",
    "serve": "serve",
    "evaluate": "evaluate",
    "explain": "answers",
    "ask": "answers",
    "impute": "answers",
    "export": "export",
    "ingest": "stores",
    "inspect": "stores",
    "verify": "stores",
    "models": "models",
    "forget": "models",
    "simulate": "stores",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_HOMES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _HOMES:
            return None
        return getattr(import_module(f"pvdask.cli.{_HOMES[cmd_name]}"), cmd_name)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            # Click repeats a misplaced argument, and an address may hold a password.
            if (hidden := re.sub(r"://\S*(@|password=)\S*", "://...", error.message)) != error.message:
                raise click.UsageError(hidden, error.ctx) from None
            raise


@click.group(cls=_Commands)
@click.version_option(__version__, prog_name="pvdask")
def commands() -> None:
    """Predict a column from rows whose entries are mostly missing, costly to read, or noisy.

    \b
    Example:
      pvdask fit patients.csv --target outcome --id patient --out runs/outcome
      pvdask predict runs/outcome/model new-patients.csv --out predictions.csv
    """


def main() -> None:
    run_command(commands)
