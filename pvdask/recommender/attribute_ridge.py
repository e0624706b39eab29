"""Kernel ridge regression from the attributes of items or users to many outputs, such as an item's weights.

Each column gives a linear kernel on its encoded features, and a column of labels another on its words.
Kernel-target alignment (Cortes et al., 2012) weighs them, and a Gaussian kernel on the weighted sum lets
columns interact. The fitted outputs are cut to their leading singular vectors, the basis.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import scipy.linalg
from scipy.optimize import nnls

from pvdask.data.block import Block
from pvdask.data.names import match_names
from pvdask.data.rows import Rows
from pvdask.data.schema import Schema, with_columns
from pvdask.data.table import Columns, Table
from pvdask.exceptions import InputError, fewer_warnings, name_some, warn
from pvdask.io.inputs import as_table
from pvdask.io.serialization import saved_as
from pvdask.parallel import tasks
from pvdask.preprocessing.encoder import RAMPS, TERMS, Encoded, Encoder
from pvdask.preprocessing.target_statistics import statistic_folds
from pvdask.preprocessing.text import with_texts

MOST_CENTRES = 6144
_MOST_COLUMNS, _RANK = 32, 256
# The columns' weights and the ridge are chosen on this many rows.
_SEARCHED_ROWS = 1536
_RIDGES = np.geomspace(0.1, 1000, 13)
# The kernel of two typical rows is the exponential of minus this.
_BANDWIDTH = 1.0


@saved_as("attribute-features")
@dataclass(frozen=True, eq=False)
class _Features:
    """Of some rows, scaled so that inner products give the weighted sum of the columns' kernels."""

    values: np.ndarray
    # By column: the terms of its distinct texts, and each row's position among those.
    terms: dict[int, tuple[Block, np.ndarray]]

    @classmethod
    def of(cls, rows: Encoded, scales: np.ndarray, word_scales: dict[int, float]) -> "_Features":
        terms = {}
        for column, scale in word_scales.items():
            distinct, owners = rows.terms[column]
            terms[column] = replace(distinct, values=distinct.values * np.float32(scale)), owners
        return cls((rows.features.values * scales)[:, scales > 0].astype(np.float32), terms)

    def products(self, other: "_Features") -> np.ndarray:
        products = self.values @ other.values.T
        for column, (distinct, owners) in self.terms.items():
            theirs, their_owners = other.terms[column]
            products += (distinct.to_scipy() @ theirs.to_scipy().T).toarray()[owners][:, their_owners]
        return products

    @cached_property
    def squares(self) -> np.ndarray:
        squares = np.square(self.values).sum(axis=1)
        for distinct, owners in self.terms.values():
            squares += np.bincount(distinct.entry_rows, distinct.values**2, distinct.n_rows)[owners]
        return squares

    def kernel(self, other: "_Features", products: np.ndarray | None = None) -> np.ndarray:
        """It overwrites the `products`, if they are given."""
        exponents = self.products(other) if products is None else products
        exponents -= self.squares[:, None] / 2
        exponents -= other.squares / 2
        return np.exp(exponents, out=exponents)


@saved_as("attribute-ridge")
@dataclass(frozen=True, eq=False)
class AttributeRidge:
    encoder: Encoder
    # For each of the encoder's features, and by column of text.
    scales: np.ndarray
    word_scales: dict[int, float]
    # Of the columns in the kernel, by name, the largest first.
    shares: dict[str, float]
    centres: _Features
    # Centres × rank, and the mean outputs in the same basis.
    coefficients: np.ndarray
    mean: np.ndarray

    @classmethod
    def fit(
        cls,
        frame: pd.DataFrame,
        sizes: np.ndarray,
        outputs: tasks.Handle,
        seed: int,
        ridge_share: float = 1.0,
    ) -> "tuple[AttributeRidge, np.ndarray] | None":
        """Also the basis, as outputs × rank. None if no column varies.

        `sizes` say how popular or active each row is. The encoder's target statistics are of these.
        The ridge is this share of the one with the least leave-one-out error.
        """
        with fewer_warnings(silent=True):
            table = as_table(_readable(frame))
            rows = Rows(table, np.log1p(sizes), None, np.arange(len(frame)))
            rows = with_texts(rows, [*map(table.columns.name, table.columns.categories)])
            schema = Schema.learn(rows.table, None, False)
            if not schema.seen.any():
                return None
            coded = rows.with_features(lambda table: schema.features(table, "the model", keeps_texts=True))
            encoder = Encoder.fit(coded.persist(), schema, {RAMPS, TERMS}, _MOST_COLUMNS, seed)
        given = table.collect(), table.columns, statistic_folds(rows, seed)
        return tasks.run("fit-attributes", _fit, encoder, *given, outputs, seed, ridge_share)

    @property
    def columns(self) -> Columns:
        assert self.encoder.schema is not None
        return self.encoder.schema.columns

    def check_columns(self, frame: pd.DataFrame, what: str) -> None:
        given = match_names(self.shares, list(frame.columns))
        if not given:
            raise InputError(
                f"The {what} have none of the model's attributes, {name_some(self.shares)}. Add them."
            )
        if lacking := [name for name in self.shares if name not in given]:
            warn(f"The {what} have no column {name_some(lacking)}, so it counts as missing.")

    def predict(self, frame: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        """The rows' outputs in the basis, less their mean, and their cosines with the centres.

        A column that the frame lacks is all gaps.
        """
        with tasks.in_place(), fewer_warnings(silent=True):
            table = with_columns(self._read(frame), self.columns.names or ())
            rows = _Features.of(
                self.encoder.encode(table.collect(), table.columns), self.scales, self.word_scales
            )
            products = rows.products(self.centres)
            cosines = products / np.sqrt(rows.squares[:, None] + 1e-9) / np.sqrt(self.centres.squares + 1e-9)
            return rows.kernel(self.centres, products) @ self.coefficients, cosines

    def _read(self, frame: pd.DataFrame) -> Table:
        """The fit's decimal mark and order of dates decide, unless these values plainly have others."""
        with suppress(InputError):
            return as_table(frame, self.columns)
        try:
            return as_table(frame, replace(self.columns, conventions={}))
        except InputError as error:
            raise InputError(str(error).replace("X, row", "The attributes' row")) from None


def _readable(frame: pd.DataFrame) -> pd.DataFrame:
    """A column that mixes numbers and words, such as sizes of 6 and XL, is one of labels."""
    mixed = []
    for name in frame.columns:
        try:
            as_table(frame[[name]])
        except InputError:
            mixed.append(name)
    return frame.astype(dict.fromkeys(mixed, "string")).astype(dict.fromkeys(mixed, "category"))


def _fit(
    encoder: Encoder,
    block: Block,
    columns: Columns,
    folds: np.ndarray,
    outputs: np.ndarray,
    seed: int,
    ridge_share: float,
) -> tuple[AttributeRidge, np.ndarray] | None:
    rng, mean = np.random.default_rng(seed), outputs.mean(axis=0)
    outputs = outputs - mean
    some = np.sort(rng.permutation(len(outputs))[:_SEARCHED_ROWS])
    sample, target = encoder.encode(block.take(some), columns, folds[some]), outputs[some] @ outputs[some].T
    if not (aligned := _aligned(sample, target)):
        return None
    scales, word_scales, shares = aligned
    features = _Features.of(sample, scales, word_scales)
    ridge = np.float32(ridge_share * _best_ridge(features.kernel(features), target))

    centres = _Features.of(encoder.encode(block, columns, folds), scales, word_scales)
    matrix = centres.kernel(centres)
    matrix[np.diag_indices(len(matrix))] += ridge
    root = scipy.linalg.cho_factor(matrix.T, overwrite_a=True, check_finite=False)

    def solve(right: np.ndarray) -> np.ndarray:
        return scipy.linalg.cho_solve(root, right, check_finite=False)

    # A few power iterations find the leading directions of the fitted outputs, Y − ridge × solve(Y).
    basis = rng.standard_normal((outputs.shape[1], min(_RANK, *outputs.shape)), np.float32)
    for _ in range(3):
        fitted = outputs @ basis
        fitted -= ridge * solve(fitted)
        basis = np.linalg.qr(outputs.T @ (fitted - ridge * solve(fitted)))[0]
    basis = np.ascontiguousarray(np.linalg.qr(np.column_stack([mean, basis]))[0][:, :_RANK], np.float32)
    described = encoder.for_new_rows(), scales, word_scales, shares, centres
    return AttributeRidge(*described, solve(outputs @ basis), mean @ basis), basis


def _aligned(
    rows: Encoded, target: np.ndarray
) -> tuple[np.ndarray, dict[int, float], dict[str, float]] | None:
    """The scales of the features and of the texts, and the shares. `target` is the outputs' Gram matrix."""
    encoder, values = rows.encoder, rows.features.values
    assert encoder.ramps is not None
    sources, owners = np.unique(encoder.sources[encoder.ramps.owners], return_inverse=True)
    parts = [_Features(values[:, owners == place], {}) for place in range(len(sources))]
    parts += [_Features(values[:, :0], {column: terms}) for column, terms in rows.terms.items()]
    # A row's product with itself says nothing of other rows.
    pairs, kernels, spreads = np.triu_indices(len(target), 1), [], []
    for part in parts:
        kernel = part.products(part)
        kernel -= kernel.mean(axis=0)
        kernel -= kernel.mean(axis=1, keepdims=True)
        spreads.append(float(kernel.diagonal().mean()))
        kernels.append(kernel[pairs] / spreads[-1] if spreads[-1] > 1e-6 else 0 * kernel[pairs])
    if not (varies := np.array(spreads) > 1e-6).any():
        return None
    gram = ((stacked := np.array(kernels)) @ stacked.T).astype(float)
    root = np.linalg.cholesky(gram + np.diag(1e-3 * gram.diagonal() + 1e-9))
    weights = nnls(root.T, np.linalg.solve(root, stacked @ target[pairs]))[0] * varies
    weights = weights / weights.sum() if weights.any() else varies / varies.sum()
    scales = np.sqrt(_BANDWIDTH * weights / np.maximum(spreads, 1e-6))
    of_words = zip(rows.terms, scales[len(sources) :].tolist(), strict=True)
    sums = np.bincount(np.array([*sources, *rows.terms], int), weights).round(3)
    largest = np.argsort(-sums, kind="stable")[: np.count_nonzero(sums)].tolist()
    shares = {rows.coded.columns.name(column): float(sums[column]) for column in largest}
    return scales[owners], {column: scale for column, scale in of_words if scale}, shares


def _best_ridge(kernel: np.ndarray, target: np.ndarray) -> float:
    """By the leave-one-out error of all the outputs."""
    energies, vectors = np.linalg.eigh(kernel)

    def error(ridge: float) -> float:
        inverse = (vectors / (energies.clip(0) + np.float32(ridge))) @ vectors.T
        return float(np.sum(np.einsum("ij,ij->i", inverse @ target, inverse) / inverse.diagonal() ** 2))

    return float(min(_RIDGES, key=error))
