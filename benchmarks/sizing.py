"""A cost model of a run for one item of a set of ratings, and its projections.

Its constants are fitted to `full_size` at shares of 0.1, 0.3 and 1, on 2.6 GHz Zen 4 cores.
"""

from dataclasses import dataclass

from benchmarks.common import print_table

_EXACT_ROWS, _CENTRES = 32_768, 1024
_IDLE_WORKER_BYTES = 0.5e9


@dataclass(frozen=True)
class Job:
    rows: int
    entries: int
    labelled_rows: int
    labelled_entries: int

    def seconds(self, workers: int) -> dict[str, float]:
        """By stage. Each has a part that workers share and a part that they do not."""
        labelled, own = self.labelled_rows, self.labelled_entries
        rest, others = self.rows - labelled, self.entries - own
        compared = 0.8 * min(labelled, _EXACT_ROWS)
        exact = labelled <= _EXACT_ROWS
        against = labelled if exact else _CENTRES

        def fit(rows: float) -> float:
            pairs = rows * (rows / 2 if exact else 1.6 * _CENTRES)
            return pairs * _pair_seconds(own / labelled) + rows * own / labelled * 0.42e-6

        stages = {
            "ingest": (self.entries * 0.18e-6, 4),
            "compare": (compared * 0.55e-3 + own * 0.3e-6 + fit(compared), 20 + compared * 0.35e-3),
            "refit": (fit(labelled), 8 + labelled * 60e-6),
            "predict": (rest * against * _pair_seconds(others / rest), 2),
        }
        return {name: shared / workers + alone for name, (shared, alone) in stages.items()}

    def worker_bytes(self, workers: int) -> float:
        """With every kernel block kept. In less, blocks are recomputed."""
        rows, held = self.labelled_rows, 35 * self.labelled_entries
        if rows <= _EXACT_ROWS:
            return _IDLE_WORKER_BYTES + held + 2 * rows**2 / workers
        return _IDLE_WORKER_BYTES + (held + 4 * rows * _CENTRES) / workers


def _pair_seconds(entries_a_row: float) -> float:
    return (13 + 0.09 * entries_a_row) * 1e-9


def _projection(rows: int, entries_a_row: int, workers: int) -> list[object]:
    """Two fifths of the rows are labelled, and as in the Prize's data they hold two thirds of the entries."""
    job = Job(rows, rows * entries_a_row, rows * 2 // 5, rows * entries_a_row * 2 // 3)
    minutes = sum(job.seconds(workers).values()) / 60
    return [f"{rows:,}", entries_a_row, workers, f"{minutes:.1f}", f"{job.worker_bytes(workers) / 1e9:.1f}"]


if __name__ == "__main__":
    shapes = [
        (500_000, 20, 2),
        (500_000, 200, 2),
        (500_000, 200, 8),
        (5_000_000, 200, 8),
        (5_000_000, 200, 32),
    ]
    header = ["rows", "entries a row", "workers", "minutes", "GB a worker"]
    print_table(header, (_projection(*shape) for shape in shapes))
