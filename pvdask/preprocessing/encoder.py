"""What learners see of a row. An `Encoder` is fitted once a fold, and all its learners share the result.

table ─► codes ─► dense ─┬─► gaps                     the stack's levels
                         ├─► filled ─► features       the trees; the learnt kernel
                         └─► indicators               the searched kernel, SGD
table ─► terms                                        a recommender's attributes

`dense` has the columns themselves, and then what is derived from them: target statistics, topics and the
calendar. Cells are hidden before that, so everything else speaks of the user's columns alone.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np
from dask.sizeof import sizeof

from pvdask.data.block import Block
from pvdask.data.rows import Rows
from pvdask.data.schema import Schema
from pvdask.data.table import Columns, Part, Step, Table
from pvdask.exceptions import fewer_warnings
from pvdask.io.serialization import saved_as
from pvdask.model_selection.folds import draw_rows
from pvdask.parallel import tasks
from pvdask.preprocessing.calendar import Calendar
from pvdask.preprocessing.gaps import GapMixture
from pvdask.preprocessing.ramps import Features, Filled, Ramps
from pvdask.preprocessing.screening import best_columns
from pvdask.preprocessing.target_statistics import TargetStatistics, statistic_folds, statistic_targets
from pvdask.preprocessing.text import TextFeatures
from pvdask.preprocessing.trends import clipped, trend_ranges

Value = TypeVar("Value")

# The parts of an encoder that a learner may need.
INDICATORS, GAPS, RAMPS, TERMS = "indicators", "gaps", "ramps", "terms"
_FITTED_ROWS, _PATTERN_ROWS, _TEXT_ROWS = 16_384, 4096, 65_536


@saved_as("encoder")
@dataclass(frozen=True, eq=False)
class Encoder:
    """It has only the parts that its learners need."""

    # It matches a table to the training columns, and turns categories into codes.
    schema: Schema | None = None
    # It turns codes into indicators.
    indicators: Schema | None = None
    # The positions of the columns that are made dense. The other parts number them from 0.
    columns: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    statistics: TargetStatistics = field(default_factory=TargetStatistics)
    gaps: GapMixture | None = None
    ramps: Ramps | None = None
    calendar: Calendar | None = None
    # By the position among `columns`.
    texts: dict[int, TextFeatures] = field(default_factory=dict)
    # For each dense column, its median or its commonest category.
    typical: np.ndarray | None = None
    # The training range of each column along which a trend is carried on. Learners see it clipped to that.
    trend_ranges: dict[int, tuple[Any, Any]] = field(default_factory=dict)
    # By the table's position of each of `columns` that holds text.
    words: dict[int, TextFeatures] = field(default_factory=dict)

    @classmethod
    def fit(
        cls,
        rows: Rows,
        schema: Schema | None,
        needs: set[str],
        n_dense: int,
        seed: int,
        wider: Rows | None = None,
    ) -> "Encoder":
        """`schema` has been applied to the rows. Target statistics come from any `wider` ones."""
        if schema is None:
            return cls()

        def coded(table: Table) -> Table:
            return table.then(schema.without_texts, schema.columns) if schema.columns.texts else table

        encoder, worded, rows = cls(schema), rows, rows.with_features(coded)
        if needs & {GAPS, RAMPS}:
            columns = best_columns(rows, n_dense)
            narrow = (wider or worded).with_features(lambda table: coded(table).select(columns.tolist()))
            ranges = trend_ranges(rows.with_features(lambda table: table.select(columns.tolist())))
            encoder = replace(
                encoder,
                columns=columns,
                statistics=TargetStatistics.fit(narrow, seed),
                texts=_fit_texts(worded, columns, seed),
                trend_ranges={int(columns[place]): ends for place, ends in ranges.items()},
            )
            drawn = draw_rows(len(rows), _FITTED_ROWS, seed)
            sample = (
                worded.table.take(drawn).handles(),
                worded.table.columns,
                statistic_folds(rows, seed)[drawn],
            )
            encoder = tasks.run("fit-encoder", _with_dense_parts, encoder, *sample)
        if TERMS in needs:
            table = worded.table
            words = {
                column: TextFeatures.of_words(table.column(column), table.columns.categories[column])
                for column in encoder.columns.tolist()
                if column in table.columns.texts and schema.seen[column]
            }
            encoder = replace(encoder, words=words)
        if INDICATORS in needs:
            with fewer_warnings(silent=True):  # The schema has given them.
                indicators = Schema.learn(rows.table, rows.weights, True, rows.population)
            indicators.seen[encoder.columns[list(encoder.texts)]] = False
            sources = encoder.linear_sources[schema.columns.count :]
            names = [
                f"{schema.columns.name(source)}, derived {n}" for n, source in enumerate(sources.tolist())
            ]
            encoder = replace(encoder, indicators=indicators.with_numbers(names) if names else indicators)
        return encoder

    def for_new_rows(self) -> "Encoder":
        """Without what only training rows need."""

        def last(tables: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
            return {column: table[-1:] for column, table in tables.items()}

        statistics = self.statistics
        return replace(
            self,
            statistics=replace(
                statistics, tables=last(statistics.tables), shrinkages=last(statistics.shrinkages)
            ),
            texts={place: replace(text, weights=text.weights[-1:]) for place, text in self.texts.items()},
        )

    @property
    def has_folds(self) -> bool:
        """Whether a training row's features depend on its fold."""
        return bool(self.statistics.tables or self.texts)

    @property
    def can_impute(self) -> bool:
        return self.typical is not None

    @property
    def sources(self) -> np.ndarray:
        """The table's column behind each of `Encoded.dense`."""
        of_texts = [place for place, text in self.texts.items() for _ in range(text.topics.shape[1])]
        of_dates = self.calendar.sources if self.calendar else []
        return np.concatenate(
            [self.columns, self.columns[self.statistics.sources + of_texts], of_dates]
        ).astype(int)

    @property
    def linear_sources(self) -> np.ndarray:
        """The table's column behind each column that `indicators` is made from."""
        assert self.schema is not None
        waves = self.calendar.wave_sources if self.calendar else []
        return np.concatenate(
            [range(self.schema.columns.count), self.sources[len(self.columns) :], waves]
        ).astype(int)

    @cached_property
    def dense_places(self) -> np.ndarray:
        """For each of the table's columns, its place among `columns`, or −1."""
        assert self.schema is not None
        places = np.full(self.schema.columns.count, -1)
        places[self.columns] = np.arange(len(self.columns))
        return places

    @cached_property
    def indicator_steps(self) -> tuple[Step, ...]:
        """From the columns of `linear_sources` to indicators. Matching many labels is worth doing once."""
        assert self.schema is not None
        assert self.indicators is not None
        columns = replace(self.indicators.columns, categories=self.schema.columns.categories)
        return self.indicators.features(Table((Part(None, 0),), columns), "the model").parts[0].steps

    def by_linear_column(self, shares: np.ndarray) -> np.ndarray:
        """From an amount for each of `linear_sources` to one for each of the table's columns."""
        return np.bincount(self.linear_sources, shares)

    @property
    def dense_names(self) -> list[tuple[str, int]]:
        """For each of `Encoded.dense`, a key that fits share: its source, and its statistic's number."""
        assert self.schema is not None
        counts: Counter[int] = Counter()
        names = []
        for source in self.sources.tolist():
            names.append((self.schema.columns.name(source), counts[source]))
            counts[source] += 1
        return names

    def by_column(self, amounts: np.ndarray) -> np.ndarray:
        """Add up an amount for each dense column into one for each of the table's, as shares of the whole."""
        assert self.schema is not None
        sums = np.bincount(self.sources, amounts, self.schema.columns.count)
        return sums / (sums.sum() or 1)

    def encode(self, block: Block, columns: Columns, folds: np.ndarray | None = None) -> "Encoded":
        """Training rows give their `statistic_folds`, so that no row's own target is in its statistics."""
        return Encoded(self, Table((Part(block, block.n_rows),), columns), folds)


class _Lazy(Generic[Value]):
    """Like `cached_property`, which before Python 3.12 lets only one thread compute at a time."""

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self._compute = compute

    def __get__(self, instance: Any, owner: type) -> Value:
        return vars(instance).setdefault(self._compute.__name__, self._compute(instance))


@dataclass(eq=False)
class Encoded:
    """Some rows in a task. Each view of them is computed when a learner first asks for it."""

    encoder: Encoder
    # The rows as they were given, in one block.
    table: Table
    folds: np.ndarray | None = None

    def __len__(self) -> int:
        return self.table.n_rows

    @_Lazy
    def coded(self) -> Table:
        """In the training data's order, with codes for categories and texts."""
        schema = self.encoder.schema
        return schema.features(self.table, "the model", keeps_texts=True) if schema else self.table

    @_Lazy
    def given(self) -> Block:
        return self.coded.loaders()[0]()

    @_Lazy
    def codes(self) -> Block:
        schema = self.encoder.schema
        return clipped(schema.without_texts(self.given) if schema else self.given, self.encoder.trend_ranges)

    @_Lazy
    def excess(self) -> np.ndarray:
        """Shape (rows, trends): how far a row is past each of `Encoder.trend_ranges`, up to its length."""
        beyond = [self.given.column(place) - self.codes.column(place) for place in self.encoder.trend_ranges]
        lengths = np.ptp(list(self.encoder.trend_ranges.values()), axis=1)
        return np.nan_to_num(np.transpose(beyond)).clip(-lengths, lengths)

    @_Lazy
    def indicators(self) -> Block:
        encoder, block = self.encoder, self.codes
        if len(encoder.linear_sources) > block.n_columns:
            waves = [encoder.calendar.waves(self.given)] if encoder.calendar else []
            block = block.beside(Block.from_dense(np.hstack([self.dense[:, len(encoder.columns) :], *waves])))
        for step in encoder.indicator_steps:
            block = step(block)
        return block

    @_Lazy
    def dense(self) -> np.ndarray:
        """The encoder's columns with NaN for gaps, then what is derived from them."""
        encoder = self.encoder
        values = self.codes.dense_columns(encoder.dense_places, len(encoder.columns))
        predicted, topics = {}, []
        for place, text in encoder.texts.items():
            labels = self.coded.columns.categories[column := int(encoder.columns[place])]
            predicted[place], found = text.of(self.given.column(column), labels, self.folds)
            topics.append(found)
        statistics = encoder.statistics.of(values, self.folds, predicted)
        # A text's statistic stands for its label. A learner that leant on the label would misread a new one.
        for place in encoder.texts:
            values[:, place] *= 0
        dates = [encoder.calendar.features(self.given)] if encoder.calendar else []
        return np.concatenate([values, *statistics, *topics, *dates], axis=1)

    @_Lazy
    def terms(self) -> dict[int, tuple[Block, np.ndarray]]:
        """By column. See `TextFeatures.terms`."""
        labels, words = self.coded.columns.categories, self.encoder.words
        return {j: words[j].terms(self.given.column(j), labels.get(j, ())) for j in words}

    @_Lazy
    def gaps(self) -> tuple[np.ndarray, np.ndarray]:
        """See `GapMixture.explain`."""
        assert self.encoder.gaps is not None
        return self.encoder.gaps.explain(np.isnan(self.dense[:, : len(self.encoder.columns)]))

    @property
    def lost(self) -> np.ndarray:
        """Each row's estimated share of entries that were lost beyond the training rows' gaps."""
        return self.gaps[1]

    @_Lazy
    def nearness(self) -> np.ndarray:
        """See `GapMixture.nearness`."""
        assert self.encoder.gaps is not None
        return self.encoder.gaps.nearness(self.lost, self.codes.row_counts)

    @_Lazy
    def filled(self) -> Filled:
        assert self.encoder.ramps is not None
        return self.encoder.ramps.fill(self.dense)

    @_Lazy
    def features(self) -> Features:
        assert self.encoder.ramps is not None
        return self.encoder.ramps.features(self.dense, self.filled, self.gaps[0])


sizeof.register(Encoded, lambda rows: sum(map(sizeof, vars(rows).values())))


def _fit_texts(rows: Rows, columns: np.ndarray, seed: int) -> dict[int, TextFeatures]:
    places = [place for place, column in enumerate(columns.tolist()) if column in rows.table.columns.texts]
    if not places:
        return {}
    targets, drawn = (
        statistic_targets(replace(rows, population=None))[0],
        draw_rows(len(rows), _TEXT_ROWS, seed),
    )
    by_row = targets(rows.y), rows.row_weights / rows.row_weights.mean(), statistic_folds(rows, seed)
    calls = []
    for column in columns[places].tolist():
        table = rows.table.take(drawn).select([column])
        calls.append((table.handles(), table.columns, 0, *(values[drawn] for values in by_row)))
    found = tasks.run_each("fit-texts", TextFeatures.fit, calls)
    return {place: text for place, text in zip(places, found, strict=True) if text}


def _with_dense_parts(encoder: Encoder, blocks: list[Block], columns: Columns, folds: np.ndarray) -> Encoder:
    order, n_given = np.random.default_rng(0).permutation(len(folds)), len(encoder.columns)
    sample = Block.stack(blocks).take(order)
    encoder = replace(encoder, calendar=Calendar.of(sample, columns))
    X = encoder.encode(sample, columns, folds[order]).dense
    categories = np.flatnonzero(np.isin(encoder.columns, list(columns.categories))).tolist()
    typical = [_typical(values, place in categories) for place, values in enumerate(X[:_PATTERN_ROWS].T)]
    gaps = GapMixture.fit(np.isnan(X[:_PATTERN_ROWS, :n_given]))
    return replace(encoder, gaps=gaps, ramps=Ramps.fit(X, categories, n_given), typical=np.array(typical))


def _typical(values: np.ndarray, is_category: bool) -> float:
    if not len(values := values[~np.isnan(values)]):
        return 0.0
    return float(np.bincount(values.astype(int)).argmax() if is_category else np.median(values))
