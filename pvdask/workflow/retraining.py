"""A run's dealings with its registry: is there anything new, what is current, and what gets promoted."""

from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from pvdask.io import serialization
from pvdask.parallel import progress
from pvdask.workflow.output import MODEL
from pvdask.workflow.promotion import Verdict
from pvdask.workflow.registry import Registry, Version


class Retraining:
    def __init__(self, registry: Registry, fingerprint: str, settings_key: str) -> None:
        self._registry, self._current = registry, registry.current()
        self._identity = {"fingerprint": fingerprint, "settings": settings_key}

    def finished_version(self) -> Version | None:
        """The latest version, if it came from this very data and these settings."""
        versions = self._registry.versions()
        if not versions or not self._identity.items() <= versions[-1].record.items():
            return None
        # A run that died between publishing and promoting left its last step to this one.
        if versions[-1].record.get("passed_gate") and not self._registry.was_ever_current(versions[-1]):
            self._promote(versions[-1])
        return versions[-1]

    @property
    def key(self) -> str:
        """A warm start makes the result depend on the current version too."""
        return self._current.name if self._current else ""

    @property
    def has_same_settings(self) -> bool:
        return bool(self._current and self._current.record.get("settings") == self._identity["settings"])

    def current_model(self) -> Any:
        return serialization.load(self._current.location / MODEL) if self._current else None

    def reserve(self, verdicts: dict[str, Verdict]) -> Version:
        record = self._identity | {
            "scores": {name: verdict.scores for name, verdict in verdicts.items()},
            "passed_gate": all(verdict.passed for verdict in verdicts.values()),
            "rival": self.key,
        }
        return replace(self._registry.reserve(), record=record)

    def account(self, version: Version, promoted: bool | None = None) -> dict[str, Any]:
        """For metrics.json. Before the version is published, `promoted` is what the gate says."""
        passed = version.record["passed_gate"]
        promoted = passed if promoted is None else promoted
        if not passed:
            reason = f"it is worse than {self.key} in the gate, beyond noise"
        elif not promoted:
            reason = "another run changed the current version meanwhile"
        else:
            reason = (
                f"it is no worse than {self.key} in the gate"
                if self._current
                else "there was no current model"
            )
        current = version.name if promoted else getattr(self._registry.current(), "name", None)
        versions = {own.name: own for own in [version, *self._registry.versions()]}
        history = [
            {
                "version": name,
                "created": own.published or datetime.now(UTC).isoformat(timespec="seconds"),
                "current": name == current,
                **{key: own.record.get(key) for key in ("passed_gate", "fingerprint", "scores")},
            }
            for name, own in sorted(versions.items())
        ]
        return {"version": version.name, "promoted": promoted, "reason": reason, "history": history}

    def publish(self, version: Version) -> dict[str, Any]:
        """Once the version's files are all written. Returns the final account."""
        self._registry.publish(version, version.record)
        account = self.account(version, version.record["passed_gate"] and self._promote(version))
        outcome = "is now current" if account["promoted"] else "is kept but not promoted"
        progress.note(f"Version {version.name} {outcome}: {account['reason']}.")
        return account

    def _promote(self, version: Version) -> bool:
        """Only over the very version that it was judged against."""
        return version.record.get("rival") == self.key and self._registry.promote(version, self._current)
