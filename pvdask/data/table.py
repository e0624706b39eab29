"""A table with gaps, as a recipe for blocks that workers load for themselves."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from operator import attrgetter, call
from typing import Any

import numpy as np

from pvdask.data.block import Block
from pvdask.parallel import tasks

Step = Callable[[Block], Block]

# Up to this many rows, handing them to another thread or to a worker costs about as much as scoring them.
FEW_ROWS = 64
# At most this many blocks are joined, into one of at most this many rows.
_MOST_JOINED, _JOINED_ROWS = 8, 2048
# The convention of a column of categories in which Yes and yes are different labels.
KEEPS_SPELLINGS = "keeps_spellings"


class Kind:
    """What a column holds. Models and stores save these words."""

    NUMBERS, BOOLEANS, CATEGORIES = "numbers", "booleans", "categories"
    # Dates are days since 1970. Times of day and durations are hours.
    DATES, TIMES = "dates", "times"
    # An array does not say what its numbers stand for.
    EMPTY, UNKNOWN = "empty", ""


def rows_per_block(n_rows: int, n_columns: int) -> int:
    """About 64 blocks. It follows from the shape alone, so that no result depends on layout or workers."""
    largest = 65_536 if n_columns <= 256 else 8_192
    return int(np.clip(2 ** int(n_rows // 64).bit_length(), 1_024, largest))


def block_sizes(n_rows: int, size: int) -> tuple[int, ...]:
    return tuple(min(size, n_rows - start) for start in range(0, n_rows, size))


@dataclass(frozen=True)
class Columns:
    """What the columns are called and what they hold."""

    count: int
    names: tuple[str, ...] | None = None
    # A categorical column's values are positions in its tuple or `Texts`. The key is the column's position.
    categories: dict[int, Sequence[str]] = field(default_factory=dict)
    # In ratings, columns are items: a source may lack some or bring new ones.
    ratings: bool = False
    # What each column's values stand for, if the source says so.
    kinds: tuple[str, ...] = field(default=(), compare=False)
    # The source's options for reading cells, which hold for a model's later input too.
    missing: tuple[str, ...] = field(default=(), compare=False)
    date_order: str | None = field(default=None, compare=False)
    # The categorical columns whose labels are learnt by their words too.
    texts: tuple[int, ...] = field(default=(), compare=False)
    # By position, how the source spelt a column: the fields of a reader's `Convention`, or KEEPS_SPELLINGS.
    conventions: dict[int, dict[str, Any]] = field(default_factory=dict, compare=False)
    # For each column that summarises another's past, that one's name. Such columns come last.
    sources: dict[str, str] = field(default_factory=dict, compare=False)
    # Those of them that come from a group's earlier rows.
    of_history: tuple[str, ...] = field(default=(), compare=False)

    @property
    def given(self) -> "Columns":
        """Those that the user knows."""
        return self.select([j for j in range(self.count) if self.name(j) not in self.sources])

    @property
    def without_history(self) -> "Columns":
        sources = {name: source for name, source in self.sources.items() if name not in self.of_history}
        return replace(self.select(range(self.count - len(self.of_history))), sources=sources, of_history=())

    @property
    def owners(self) -> np.ndarray | None:
        """For each column, its own position or its source's. None if no column is derived."""
        if not self.sources:
            return None
        places = {name: place for place, name in enumerate(self.names or ())}
        return np.array([places[self.sources.get(name, name)] for name in places])

    def select(self, kept: Sequence[int]) -> "Columns":
        names = None if self.names is None else tuple(self.names[old] for old in kept)
        categories = {new: self.categories[old] for new, old in enumerate(kept) if old in self.categories}
        kinds = tuple(map(self.kind, kept)) if self.kinds else ()
        texts = tuple(new for new, old in enumerate(kept) if old in self.texts) if self.texts else ()
        conventions = {new: self.conventions[old] for new, old in enumerate(kept) if old in self.conventions}
        chosen = replace(self, count=len(kept), names=names, categories=categories, kinds=kinds, texts=texts)
        return replace(chosen, conventions=conventions)

    def convention(self, position: int) -> dict[str, Any]:
        """Earlier releases saved none, and read two digits as a year up to 2068."""
        return self.conventions.get(
            position, {"last_year": 2068} if self.kind(position) == Kind.DATES else {}
        )

    @property
    def conventions_by_name(self) -> dict[str, dict[str, Any]]:
        return {self.name(j): saved for j in range(self.count) if (saved := self.convention(j))}

    def zone(self, position: int) -> str | None:
        """The IANA name or fixed offset of a column of dates that had one. Its values are in UTC."""
        return self.convention(position).get("zone") or None

    def kind(self, position: int) -> str:
        if position in self.categories:
            return Kind.CATEGORIES
        return self.kinds[position] if self.kinds else Kind.UNKNOWN

    def name(self, position: int) -> str:
        return str(position) if self.names is None else self.names[position]


@dataclass(frozen=True, eq=False)
class Part:
    """One block: a Block, a picklable function that loads it, or a task's handle; then steps to apply."""

    source: Any
    n_rows: int
    steps: tuple[Step, ...] = ()

    @property
    def is_held(self) -> bool:
        return not (self.steps or isinstance(self.source, Block) or callable(self.source))


@dataclass(frozen=True, eq=False)
class Table:
    parts: tuple[Part, ...]
    columns: Columns

    @classmethod
    def of_block(cls, block: Block, columns: Columns | None = None) -> "Table":
        sizes = block_sizes(block.n_rows, rows_per_block(block.n_rows, block.n_columns))
        stops = np.cumsum(sizes, dtype=int)
        parts = (Part(block.take(np.arange(b - n, b)), n) for n, b in zip(sizes, stops, strict=True))
        return cls(tuple(parts), columns or Columns(block.n_columns))

    @property
    def n_rows(self) -> int:
        return sum(part.n_rows for part in self.parts)

    @property
    def n_columns(self) -> int:
        return self.columns.count

    @property
    def is_here(self) -> bool:
        """Whether this process has the rows in its memory."""
        return all(isinstance(part.source, Block) for part in self.parts)

    @property
    def is_few(self) -> bool:
        return self.n_rows <= FEW_ROWS and self.is_here

    @property
    def offsets(self) -> np.ndarray:
        """Each block's first row, then the number of rows."""
        return np.cumsum([0, *(part.n_rows for part in self.parts)])

    def split(self, values: np.ndarray) -> list[np.ndarray]:
        """Cut an array with one entry a row at the blocks' borders."""
        return np.split(values, self.offsets[1:-1]) if self.parts else []

    def then(self, step: Step, columns: Columns | None = None) -> "Table":
        """Apply a step that keeps the rows to every block, when it is loaded."""
        return self.then_each([step] * len(self.parts), columns)

    def take(self, chosen: np.ndarray) -> "Table":
        """The rows at which the boolean array `chosen` is true."""
        return self._rows(map(np.flatnonzero, self.split(chosen)))

    def at(self, rows: np.ndarray) -> "Table":
        """The rows at these distinct, ascending positions."""
        by_block = np.split(rows, np.searchsorted(rows, self.offsets[1:-1]))
        return self._rows(positions - start for positions, start in zip(by_block, self.offsets, strict=False))

    def _rows(self, by_block: Iterable[np.ndarray]) -> "Table":
        parts = []
        for part, rows in zip(self.parts, by_block, strict=True):
            if len(rows) == part.n_rows:
                parts.append(part)
            elif len(rows):
                parts.append(Part(part.source, len(rows), (*part.steps, partial(Block.take, rows=rows))))
        return Table(tuple(parts), self.columns)

    def then_each(self, steps: Iterable[Step], columns: Columns | None = None) -> "Table":
        """Like `then`, with a step of its own for each block."""
        pairs = zip(self.parts, steps, strict=True)
        return Table(
            tuple(Part(part.source, part.n_rows, (*part.steps, step)) for part, step in pairs),
            columns or self.columns,
        )

    def select(self, kept: Sequence[int]) -> "Table":
        """These columns, in this order. The others' values and masks are both gone."""
        numbers = np.full(self.n_columns, -1, np.int32)
        numbers[list(kept)] = np.arange(len(kept))
        step = partial(Block.renumber, numbers=numbers, n_columns=len(kept))
        return self.then(step, self.columns.select(kept))

    def submit(
        self, name: str, function: Callable[..., Any], *shared: Any, each: Sequence[Any] | None = None
    ) -> list[tasks.Handle]:
        """Start function(block, *shared), or function(block, each[i], *shared), for every block."""
        arguments = [()] * len(self.parts) if each is None else [(item,) for item in each]
        pairs = zip(self.parts, arguments, strict=True)
        calls = [(_Apply(part.steps, function), part.source, *extra, *shared) for part, extra in pairs]
        return tasks.submit_each(name, call, calls)

    def map(
        self, name: str, function: Callable[..., Any], *shared: Any, each: Sequence[Any] | None = None
    ) -> list[Any]:
        """`submit`, then the results in block order."""
        return tasks.gather(self.submit(name, function, *shared, each=each), name.replace("-", " "))

    def reduce(
        self,
        name: str,
        function: Callable[..., Any],
        *shared: Any,
        each: Sequence[Any] | None = None,
        combine: Callable[[list[Any]], Any] | None = None,
    ) -> Any:
        """`submit`, then the results' sum, or what `combine` makes of them. See `tasks.reduce`."""
        return tasks.reduce(self.submit(name, function, *shared, each=each), combine)

    def handles(self) -> list[tasks.Handle]:
        # Dask would count a second handle of a block as a second block, and spill too soon.
        unloaded = Table(tuple(part for part in self.parts if not part.is_held), self.columns)
        loading = iter(unloaded.submit("load-rows", _same))
        return [part.source if part.is_held else next(loading) for part in self.parts]

    def loaders(self) -> list[Callable[[], Block]]:
        """For each block, a function that loads it inside any task. No block may be held by a worker."""
        return [partial(_Apply(part.steps, _same), part.source) for part in self.parts]

    def persist(self) -> "Table":
        """The same table, loaded once and held by the workers while the result is referenced."""
        if self.is_few and tasks.is_in_place():
            blocks = (_Apply(part.steps, _same)(part.source) for part in self.parts)
            return Table(tuple(Part(block, block.n_rows) for block in blocks), self.columns)
        return self.with_blocks(self.handles())

    def with_blocks(self, sources: Iterable[Any], columns: Columns | None = None) -> "Table":
        """A table cut as this one is, with a new source for each block."""
        pairs = zip(sources, self.parts, strict=True)
        return Table(tuple(Part(source, part.n_rows) for source, part in pairs), columns or self.columns)

    def regroup(self, sizes: Sequence[int]) -> "Table":
        """The same rows, cut into blocks of these sizes and held by the workers."""
        if [part.n_rows for part in self.parts] == list(sizes):
            return self.persist()
        handles, offsets = self.handles(), self.offsets
        parts, start = [], 0
        for size in sizes:
            first = int(np.searchsorted(offsets, start, "right")) - 1
            last = int(np.searchsorted(offsets, start + size, "left"))
            cut = tasks.submit("regroup-rows", _cut, handles[first:last], start - offsets[first], size)
            parts.append(Part(cut, size))
            start += size
        return Table(tuple(parts), self.columns)

    def coalesce(self) -> "Table":
        """`persist`, with thin blocks joined, since a task for each would cost more than its work."""
        groups: list[list[int]] = []
        for part in self.parts:
            if not groups or len(groups[-1]) == _MOST_JOINED or sum(groups[-1]) + part.n_rows > _JOINED_ROWS:
                groups.append([])
            groups[-1].append(part.n_rows)
        return self.regroup(list(map(sum, groups)))

    def collect(self) -> Block:
        """All rows in this process: for samples and other small tables."""
        blocks = tasks.gather(self.handles())
        return Block.stack(blocks or [Block.from_dense(np.empty((0, self.n_columns)))])

    def column(self, position: int) -> np.ndarray:
        """One column as float64, with NaN where it is missing."""
        return np.concatenate([np.empty(0), *self.map("read-column", Block.column, position)])

    def row_counts(self) -> np.ndarray:
        """How many entries each row has."""
        return np.concatenate([np.empty(0, int), *self.map("count-entries", attrgetter("row_counts"))])


@dataclass(frozen=True, eq=False)
class _Apply:
    steps: tuple[Step, ...]
    function: Callable[..., Any]

    def __call__(self, source: Any, *arguments: Any) -> Any:
        block = source if isinstance(source, Block) else source()
        for step in self.steps:
            block = step(block)
        return self.function(block, *arguments)


def _same(block: Block) -> Block:
    return block


def _cut(blocks: list[Block], start: int, size: int) -> Block:
    if len(blocks) == 1:  # A view would keep the whole block alive.
        return blocks[0].take(np.arange(start, start + size))
    last_rows = start + size - sum(block.n_rows for block in blocks[:-1])
    return Block.stack(
        [blocks[0].rows(start, blocks[0].n_rows), *blocks[1:-1], blocks[-1].rows(0, last_rows)]
    )
