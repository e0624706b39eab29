"""Which columns are text, and what learners see of one: a ridge's prediction from its words, and its topics.

The prediction is the prior of the label's target statistic, and like it comes from the other folds. The
topics are those of latent semantic analysis.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import LinearOperator, cg
from sklearn.utils.extmath import randomized_svd

from pvdask.data.block import Block
from pvdask.data.rows import Rows
from pvdask.data.schema import FEW_CATEGORIES, positions_of
from pvdask.data.table import Columns, Table
from pvdask.data.texts import Texts, sample_texts
from pvdask.exceptions import InputError, name_some
from pvdask.io.serialization import saved_as
from pvdask.preprocessing.hashing import BUCKETS, hashed, words_of
from pvdask.preprocessing.target_statistics import N_STATISTIC_FOLDS

_EXAMINED_LABELS = 500
# Shorter labels are codes, such as those of countries.
_SHORTEST = 5
_MOST_BUCKETS, _MOST_TOPICS, _FEWEST_ROWS = 2**16, 24, 5
_RIDGES = (0.3, 1.5, 8.0)
# Words that explain a smaller share of the targets' variance are left out.
_LEAST_GAIN = 0.002
# Where a smaller share of rows has rare labels, new labels must get this share of the gain.
_FEW_RARE, _LEAST_SHARE = 0.02, 0.25
_SLAB_TEXTS = 4096


def with_texts(rows: Rows, named: Any = None) -> Rows:
    """Mark the columns of text: those `named`, or else those with many labels that differ in their words."""
    columns = rows.table.columns
    found = (place for place in columns.categories if are_texts(_some_labels(rows.table, place)))
    texts = list(found) if named is None else positions_of(named, columns)
    if others := [columns.name(place) for place in texts if place not in columns.categories]:
        raise InputError(f"Column {name_some(others)} holds no text, but numbers or dates.")
    marked = replace(columns, texts=tuple(sorted(texts)))
    return rows.with_features(lambda table: Table(table.parts, marked)) if texts else rows


def _some_labels(table: Table, place: int) -> Sequence[str]:
    labels = table.columns.categories[place]
    return list(sample_texts(table, place, _EXAMINED_LABELS)) if isinstance(labels, Texts) else labels


def are_texts(labels: Sequence[str]) -> bool:
    """Ids differ only in words that have digits."""
    examined = map(words_of, labels[:: len(labels) // _EXAMINED_LABELS + 1])
    worded = {" ".join(word for word in words if not any(map(str.isdigit, word))) for words in examined}
    return len(worded) > FEW_CATEGORIES and float(np.mean(list(map(len, worded)))) >= _SHORTEST


@saved_as("text-features")
@dataclass(frozen=True, eq=False)
class TextFeatures:
    # The buckets that several training rows had, in order, and their inverse document frequencies.
    buckets: np.ndarray
    rarities: np.ndarray
    # The ridge's, with the shape (folds + 1, buckets + 1, outputs). The last are from all rows.
    weights: np.ndarray
    # Shape (words' buckets, topics).
    topics: np.ndarray

    @classmethod
    def fit(
        cls,
        blocks: list[Block],
        columns: Columns,
        place: int,
        targets: np.ndarray,
        weights: np.ndarray,
        folds: np.ndarray,
    ) -> "TextFeatures | None":
        """None if the words say nothing of the targets, which have the shape (rows, outputs)."""
        codes = Block.stack(blocks).column(place)
        targets, weights, folds = (values[~np.isnan(codes)] for values in (targets, weights, folds))
        distinct, owners, counts = np.unique(codes[~np.isnan(codes)], return_inverse=True, return_counts=True)
        if len(distinct) < 2:
            return None
        features = cls._of_marks(marks := _hashed(columns.categories[place], distinct), counts)
        X = cls._tf_idf(features, marks)

        # The rows of each text and fold become one, with their total weight.
        targets = targets - np.average(targets, 0, weights)
        sums = np.zeros((len(distinct), N_STATISTIC_FOLDS, 1 + targets.shape[1]), np.float32)
        np.add.at(sums, (owners, folds), np.column_stack([weights, weights[:, None] * targets]))
        others = np.concatenate([sums.sum(axis=1, keepdims=True) - sums, sums.sum(axis=1, keepdims=True)], 1)

        def gain(solutions: np.ndarray, held: np.ndarray) -> float:
            """The share of the squared error that they save on rows that they have not seen."""
            predicted = (X @ solutions.reshape(X.shape[1], -1)).reshape(*held[..., 1:].shape)
            saved = np.sum(predicted * (2 * held[..., 1:] - held[..., :1] * predicted))
            return float(saved / (weights @ np.square(targets).sum(axis=1) or 1))

        ridge = max(_RIDGES, key=lambda ridge: gain(_solve(X, others[:, :1], ridge), sums[:, :1]))
        solutions = _solve(X, others, ridge)
        if (on_new_rows := gain(solutions[:, :-1], sums)) < _LEAST_GAIN:
            return None
        # Common labels, such as towns, are plain categories unless their words tell of other labels too.
        if (rare := counts[counts < _FEWEST_ROWS].sum() / len(owners)) < _FEW_RARE:
            is_held = np.eye(N_STATISTIC_FOLDS, dtype=np.float32)[
                np.arange(len(distinct)) % N_STATISTIC_FOLDS
            ]
            held = is_held[..., None] * others[:, -1:]
            if gain(_solve(X, others[:, -1:] - held, ridge), held) < _LEAST_SHARE * on_new_rows:
                return None

        # Topics say what a label that many rows have does not already.
        words = X[:, : np.searchsorted(features.buckets, BUCKETS)].multiply(np.sqrt(counts)[:, None]).tocsr()
        count = min(int(_MOST_TOPICS * min(4 * rare, 1)), len(owners) // 40, *words.shape)
        topics = randomized_svd(words, count, random_state=0)[2].T if count else np.empty((words.shape[1], 0))
        return replace(
            features, weights=solutions.transpose(1, 0, 2).copy(), topics=topics.astype(np.float32)
        )

    @classmethod
    def of_words(cls, codes: np.ndarray, labels: Sequence[str]) -> "TextFeatures":
        """With only what `terms` needs. Some code must be known."""
        distinct, counts = np.unique(codes[~np.isnan(codes)], return_counts=True)
        return cls._of_marks(_hashed(labels, distinct), counts)

    @classmethod
    def _of_marks(cls, marks: scipy.sparse.csr_array, counts: np.ndarray) -> "TextFeatures":
        frequencies = marks.T.astype(np.float32) @ counts
        n_buckets = min(_MOST_BUCKETS, np.sum(frequencies > 1))
        buckets = np.sort(np.argsort(-frequencies, kind="stable")[:n_buckets])
        rarities = np.log(counts.sum() / frequencies[buckets]).astype(np.float32) + 1
        return cls(buckets, rarities, np.empty(0), np.empty(0))

    def terms(self, codes: np.ndarray, labels: Sequence[str]) -> tuple[Block, np.ndarray]:
        """The TF-IDF of each distinct text, and each row's position among them. A gap has no terms."""
        distinct, owners = np.unique(codes, return_inverse=True)
        parts = [Block.empty(int(np.isnan(distinct).sum()), len(self.buckets))]
        if len(known := distinct[~np.isnan(distinct)]):
            parts.insert(0, Block.from_scipy(self._tf_idf(_hashed(labels, known))[:, :-1]))
        return Block.stack(parts), owners

    def of(self, codes: np.ndarray, labels: Sequence[str], folds: np.ndarray | None) -> list[np.ndarray]:
        """The rows' predictions, and their topics. Training rows give their `folds`."""
        n_outputs, known = self.weights.shape[2], ~np.isnan(codes)
        found = np.full((len(codes), n_outputs + self.topics.shape[1]), np.nan)
        if known.any():
            distinct, owners = np.unique(codes[known], return_inverse=True)
            X = self._tf_idf(_hashed(labels, distinct))
            by_fold = np.stack([X @ weights for weights in self.weights[-1 if folds is None else 0 :]])
            predicted = by_fold[0 if folds is None else folds[known], owners]
            found[known] = np.hstack([predicted, (X[:, : len(self.topics)] @ self.topics)[owners]])
        return np.hsplit(found, [n_outputs])

    def _tf_idf(self, marks: scipy.sparse.csr_array) -> scipy.sparse.csr_array:
        """Words and all else weigh alike. The last column is a constant."""
        places = np.searchsorted(self.buckets, marks.indices)
        known = np.append(self.buckets, -1)[places] == marks.indices
        # Unknown words count in a text's length, or its known ones would weigh more than in training.
        values = np.where(known, np.append(self.rarities, 0)[places], self.rarities.max(initial=1))
        parts = 2 * np.repeat(np.arange(marks.shape[0]), np.diff(marks.indptr)) + (marks.indices >= BUCKETS)
        values = (values / np.sqrt(np.bincount(parts, values**2))[parts]).astype(np.float32)
        starts = np.append(0, np.cumsum(known))[marks.indptr]
        X = scipy.sparse.csr_array(
            (values[known], places[known], starts), (marks.shape[0], len(self.buckets))
        )
        return scipy.sparse.hstack([X, scipy.sparse.csr_array(np.ones((X.shape[0], 1), np.float32))], "csr")


def _hashed(labels: Sequence[str], codes: np.ndarray) -> scipy.sparse.csr_array:
    texts = labels.take(codes) if isinstance(labels, Texts) else [labels[int(code)] for code in codes]
    slabs = np.array_split(np.array(texts, object), -(-len(codes) // _SLAB_TEXTS))
    return scipy.sparse.vstack([hashed(slab.tolist()) for slab in slabs], "csr")


def _solve(X: scipy.sparse.csr_array, sums: np.ndarray, ridge: float) -> np.ndarray:
    """Shape (columns, problems, outputs). `sums` has, by text and problem, a weight and weighted targets."""
    shape = X.shape[1], sums.shape[1], sums.shape[2] - 1
    weights = np.repeat(sums[:, :, 0], shape[2], axis=1)
    diagonal = X.power(2).T @ weights + np.float32(ridge)

    def multiply(flat: np.ndarray) -> np.ndarray:
        columns = flat.reshape(len(diagonal), -1)
        return (X.T @ (weights * (X @ columns)) + np.float32(ridge) * columns).ravel()

    system, scaling = (
        LinearOperator((diagonal.size,) * 2, apply, dtype=np.float32)
        for apply in (multiply, lambda flat: flat / np.sqrt(diagonal.ravel()))
    )
    wanted = (X.T @ sums[:, :, 1:].reshape(X.shape[0], -1)).ravel()
    return cg(system, wanted, rtol=3e-3, maxiter=30, M=scaling)[0].reshape(shape)
