"""Parameter averaging: every shard runs an epoch from the same parameters, and the results are averaged."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pvdask.core import tasks


@dataclass(frozen=True, eq=False)
class Shards:
    """Groups of rows in the form that an epoch takes, or the handles of tasks that make them."""

    items: Sequence[Any]
    sizes: Sequence[int]

    def total(self, name: str, function: Callable[..., np.ndarray], *shared: Any) -> np.ndarray:
        """The sum of function(shard, *shared), in the shards' order."""
        shared = self._sent_once(shared)
        return sum(tasks.gather([tasks.submit(name, function, item, *shared) for item in self.items]))

    def average(
        self, name: str, epoch: Callable[..., np.ndarray], seed: int, round_index: int, *shared: Any
    ) -> np.ndarray:
        """One round: the mean of epoch(shard, generator, *shared), weighted by rows."""
        shared = self._sent_once(shared)
        handles = [
            tasks.submit(name, _seeded, epoch, (seed, round_index, place), item, *shared)
            for place, item in enumerate(self.items)
        ]
        results = zip(tasks.gather(handles), self.sizes, strict=True)
        return sum(result * (size / sum(self.sizes)) for result, size in results)

    def _sent_once(self, shared: tuple[Any, ...]) -> tuple[Any, ...]:
        def is_bulky(value: Any) -> bool:
            return isinstance(value, np.ndarray) and value.nbytes * (len(self.items) - 1) > 2**20

        return tuple(tasks.share(value) if is_bulky(value) else value for value in shared)


def _seeded(epoch: Callable[..., np.ndarray], seed: Sequence[int], shard: Any, *shared: Any) -> np.ndarray:
    # The generator is made here: one that travelled with the task would have moved on in a retry.
    return epoch(shard, np.random.default_rng(seed), *shared)
