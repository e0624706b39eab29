"""What learning hands to the rest of a run."""

from dataclasses import dataclass, field
from typing import Any

from pvdask.workflow.promotion import Verdict


@dataclass(frozen=True, eq=False)
class Outcome:
    model: Any
    # By target: its part of metrics.json and, with a registry, how it did in the gate.
    targets: dict[str, dict[str, Any]]
    verdicts: dict[str, Verdict] = field(default_factory=dict)
