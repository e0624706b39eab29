"""All that tells one run from another. A pipeline, `pvdask fit` and a scheduled job differ only in these."""

import hashlib
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from pvdask import __version__
from pvdask.io.databases.addresses import Query
from pvdask.io.store.options import ReadOptions
from pvdask.parallel.cluster.settings import ClusterSettings

EVERY_ITEM = "all"
# The gate's name for the lists of a model that also predicts ratings.
LISTS = "lists"
REGRESSION, CLASSIFICATION = "regression", "classification"
MODELS = ("auto", "karma-ridge", "karma-svr", "karma-svc", "trees", "sgd")


@dataclass(frozen=True)
class ModelSettings:
    """A hyperparameter that is None is searched."""

    models: tuple[str, ...] = ()
    C: float | None = None
    epsilon: float | None = None
    alpha: float | None = None
    degree: int | None = None
    kernel: str | dict[str, Any] = "auto"
    solver: str = "auto"
    centres: int | None = None
    effort: float = 1.0
    gradient: str = "observed"
    budget: int | None = None
    copies: str | None = None
    seed: int = 0


@dataclass(frozen=True)
class JudgingSettings:
    """How models are judged and used. Each is named after its flag."""

    metric: str = "auto"
    class_weight: str | None = None
    threshold: float | None = None
    positive: str | None = None
    show_rows: bool = False
    keep_codes: bool = False
    text: tuple[str, ...] = ()
    # In seconds.
    time_limit: float | None = None
    # Names of columns.
    weight: str | None = None
    group: str | None = None
    time: str | None = None
    history: str | None = None
    # It may also be a number or a date.
    as_of: str | None = None
    # The events' subject, name, value and time, with commas between.
    event_columns: str | None = None

    @property
    def given(self) -> dict[str, Any]:
        """The settings that differ from their defaults."""
        return {
            setting.name: value
            for setting in fields(self)
            if (value := getattr(self, setting.name)) != setting.default
        }

    @property
    def columns(self) -> dict[str, str | None]:
        return {"--weight": self.weight, "--group": self.group, "--time": self.time}


@dataclass(frozen=True)
class RunSettings:
    title: str
    source: str | Query
    # If there are none, the targets are the most rated items.
    targets: tuple[str, ...] = ()
    task: str = "auto"
    # Targets whose task a pipeline knows better than `task`.
    declared_tasks: dict[str, str] = field(default_factory=dict)
    # Rows' attributes, such as a MovieLens user's age, to use as features.
    attributes: tuple[str, ...] = ()
    # Whether a table's columns are items that rows rate, so that one target is a feature of another.
    columns_are_items: bool = False
    probe: str | None = None
    events: str | None = None
    top: int | None = None
    rank_by: str = "score"
    repeats: str = "auto"
    # Files of attributes, and of the items that lists may or may not have.
    items: str | None = None
    users: str | None = None
    only: str | None = None
    exclude: str | None = None
    model: ModelSettings = field(default_factory=ModelSettings)
    judging: JudgingSettings = field(default_factory=JudgingSettings)

    reading: ReadOptions = field(default_factory=ReadOptions)
    catalog: str | None = None
    data_dir: str | None = None
    layout: Literal["dense", "sparse"] | None = None
    # None is a snapshot too, but one that may not erase most of the store.
    ingest: Literal["replace", "append"] | None = None
    store: str | None = None
    registry: str | None = None
    out: str | None = None
    overwrite: bool = False
    accept_data: bool = False
    strict: bool = False
    # How many versions to keep besides the current one.
    keep: int | None = None
    publish: str | None = None
    metrics_file: str | None = None
    metrics_gateway: str | None = field(default=None, repr=False)  # It may hold a password.
    cluster: ClusterSettings = field(default_factory=ClusterSettings)
    # A pipeline shows its work on the dashboard, so it starts a cluster even for small data.
    serves_dashboard: bool = False

    @property
    def folder(self) -> str | None:
        """Where the results go, besides a registry."""
        return self.out or (None if self.registry else f"runs/{self.title}")

    @property
    def insists_on_cluster(self) -> bool:
        """Whether it starts one however small the data is."""
        return self.serves_dashboard or self.cluster.is_asked_for

    @property
    def key(self) -> str:
        """Changes with every setting that, on the same data, could change a result."""
        asked = (
            self.targets,
            self.task,
            self.declared_tasks,
            self.attributes,
            self.columns_are_items,
            self.top,
        )
        # Registries hold keys, so a setting that is left at its default must not show in one.
        judging = sorted(self.judging.given.items()) + [("rank_by", self.rank_by)] * (self.rank_by != "score")
        judging += [("repeats", self.repeats)] * (self.repeats != "auto")
        return hashlib.sha256(
            repr((__version__, asked, self.model, bool(self.registry), *judging)).encode()
        ).hexdigest()[:16]
