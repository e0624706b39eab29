"""`pvdask models`: list, roll back and prune a registry."""

from typing import Any

import click

from pvdask.exceptions import InputError

_TARGETS_SHOWN = 3
_KEPT_BY_DEFAULT = 5


@click.command()
@click.argument("registry")
@click.option("--rollback", is_flag=True, help="Return to the version that was current before this one.")
@click.option("--to", metavar="VERSION", help="With --rollback: make this version current instead.")
@click.option("--prune", is_flag=True, help="Remove old versions, but never the current one.")
@click.option(
    "--keep",
    type=click.IntRange(min=0),
    metavar="N",
    help=f"With --prune: versions to keep besides the current one. Default: the newest {_KEPT_BY_DEFAULT}.",
)
def models(registry: str, rollback: bool, to: str | None, prune: bool, keep: int | None) -> None:
    """List a registry's versions with their scores, roll back, or prune.

    \b
    Example:
      pvdask models s3://ratings/registry
      pvdask models s3://ratings/registry --rollback --to v0007
      pvdask models s3://ratings/registry --prune --keep 3
    """
    from pvdask.io.location import Location
    from pvdask.workflow.registry import Registry, is_registry

    if to is not None and not rollback:
        raise InputError("--to applies only with --rollback.")
    if keep is not None and not prune:
        raise InputError("--keep applies only with --prune.")
    location = Location.of(registry)
    if not is_registry(location):
        raise InputError(
            f"{location} is not a pvdask registry. Give the address that runs took as --registry."
        )
    opened = Registry(location)
    if rollback:
        click.echo(f"The current version is now {opened.rollback(to)}.")
    if prune:
        removed = opened.prune(_KEPT_BY_DEFAULT if keep is None else keep)
        click.echo(f"Removed {', '.join(removed)}." if removed else "No version to remove.")
    current = opened.current()
    rows = [_row(version, version == current) for version in opened.versions()]
    click.echo(_aligned(rows) if rows else f"{location} has no versions yet.")


def _row(version: Any, is_current: bool) -> dict[str, str]:
    record = version.record
    scores = [
        f"{target}: {score['measure']} {score['candidate']:.4g}"
        for target, score in record.get("scores", {}).items()
        if score["candidate"] is not None
    ]
    more = f" and {len(scores) - _TARGETS_SHOWN:,} more" if len(scores) > _TARGETS_SHOWN else ""
    return {
        "version": version.name,
        "state": "current" if is_current else "kept" if record.get("passed_gate", True) else "failed gate",
        "published (UTC)": version.published[:16].replace("T", " "),
        "data": str(record.get("fingerprint", ""))[:12],
        "settings": str(record.get("settings", ""))[:12],
        "scores on the gate": ", ".join(scores[:_TARGETS_SHOWN]) + more,
    }


def _aligned(rows: list[dict[str, str]]) -> str:
    """Plain columns, never wrapped, so that a script can read them."""
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
