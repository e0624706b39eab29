"""Parameter averaging: every shard runs an epoch from the same parameters, and the results are averaged."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pvdask.parallel import tasks


@dataclass(frozen=True, eq=False)
class Shards:
    """Groups of rows in the form that an epoch takes, or the handles of tasks that make them."""

    items: Sequence[Any]
    sizes: Sequence[int]

    def __len__(self) -> int:
        return len(self.items)

    def each(self, name: str, function: Callable[..., Any], *shared: Any) -> list[Any]:
        """function(shard, *shared) for every shard."""
        return tasks.gather(self._submit(name, function, shared))

    def total(self, name: str, function: Callable[..., Any], *shared: Any) -> Any:
        """The sum of function(shard, *shared), in an order that follows from the number of shards."""
        return tasks.reduce(self._submit(name, function, shared))

    def average(
        self, name: str, epoch: Callable[..., np.ndarray], seed: int, round_index: int, *shared: Any
    ) -> np.ndarray:
        """One round: the mean of epoch(shard, generator, *shared), weighted by rows."""
        shared, n_rows = self._sent_once(shared), sum(self.sizes)
        calls = [
            (epoch, (seed, round_index, place), size / n_rows, item, *shared)
            for place, (item, size) in enumerate(zip(self.items, self.sizes, strict=True))
        ]
        return np.asarray(tasks.reduce(tasks.submit_each(name, _weighted, calls)))

    def _submit(self, name: str, function: Callable[..., Any], shared: tuple[Any, ...]) -> list[tasks.Handle]:
        shared = self._sent_once(shared)
        return tasks.submit_each(name, function, [(item, *shared) for item in self.items])

    def _sent_once(self, shared: tuple[Any, ...]) -> tuple[Any, ...]:
        def is_bulky(value: Any) -> bool:
            return isinstance(value, np.ndarray) and value.nbytes * (len(self.items) - 1) > 2**20

        return tuple(tasks.broadcast(value) if is_bulky(value) else value for value in shared)


def _weighted(
    epoch: Callable[..., np.ndarray], seed: Sequence[int], weight: float, shard: Any, *shared: Any
) -> np.ndarray:
    # The generator is made here: one that travelled with the task would have moved on in a retry.
    return epoch(shard, np.random.default_rng(seed), *shared) * weight
