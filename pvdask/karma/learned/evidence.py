"""Learning the kernel's weights by Adam, on the marginal likelihood of a Gaussian process on random batches."""

from dataclasses import replace

import numpy as np
from scipy.linalg import get_lapack_funcs
from scipy.special import log_ndtr

from pvdask.exceptions import RunError
from pvdask.karma.learned.kernel import PRIORS, LearnedKernel
from pvdask.preprocessing.encoding import Encoded

BATCH_ROWS = 320
_RATE = 0.2
# Expectation propagation needs to see a batch again, so two classes take turns among this many.
_BATCHES = 12
# The prior counts as if there were at most this many batches of rows, since few steps cannot learn more.
_MOST_EVIDENCE = 8


def learn_weights(
    kernel: LearnedKernel,
    rows: Encoded,
    targets: np.ndarray,
    chances: np.ndarray,
    steps: int,
    seed: tuple[int, int],
) -> dict[str, np.ndarray]:
    """The log weights. Batches draw rows by `chances`. `targets` are standardised, or ±1 for two classes."""
    generator, usable = np.random.default_rng(seed), np.count_nonzero(chances)
    size, is_binary = min(usable, BATCH_ROWS), targets.shape[1] == 1 and np.isin(targets, (-1, 1)).all()
    n_batches = min(-(-2 * usable // size) if usable > size else 1, _BATCHES) if is_binary else steps
    batches = [generator.choice(len(chances), size, False, chances / chances.sum()) for _ in range(n_batches)]
    sites = [_Sites(targets[batch, 0]) for batch in batches if is_binary]
    momenta, squares = dict.fromkeys(PRIORS, 0.0), dict.fromkeys(PRIORS, 0.0)
    for step in range(steps):
        batch = rows.take(batches[step % n_batches])
        embedded = kernel.embed(batch)
        terms = kernel.terms(embedded, embedded)
        if is_binary:
            slopes = sites[step % n_batches].slopes(terms.total())
        else:
            slopes = _gaussian_slopes(terms.total(), targets[batches[step]], kernel.noise)
        gradient = kernel.gradient(batch, embedded, terms, slopes)
        gradient["amplitudes"][4] = 0 if is_binary else np.trace(slopes) * kernel.amplitudes[4]
        rate, logs = _RATE * min(1, 2.05 - 2 * step / steps), {}
        for name, deviation in PRIORS.items():
            own = gradient[name] * min(usable / size, _MOST_EVIDENCE) + kernel.logs[name] / deviation**2
            momenta[name] = 0.8 * momenta[name] + 0.2 * own
            squares[name] = 0.98 * squares[name] + 0.02 * own**2
            direction = momenta[name] / (1 - 0.8 ** (step + 1))
            spread = np.sqrt(squares[name] / (1 - 0.98 ** (step + 1))) + 1e-6
            logs[name] = kernel.logs[name] - rate * min(deviation, 1) * direction / spread
        kernel = replace(kernel, logs=logs)
    return kernel.logs


def _gaussian_slopes(gram: np.ndarray, targets: np.ndarray, noise: float) -> np.ndarray:
    """The gradient of the negative log likelihood by the kernel matrix: (K⁻¹ − ααᵀ)/2 for each output."""
    inverse = _inverse(gram, noise)
    coefficients = inverse @ targets.astype(np.float32)
    return (inverse * targets.shape[1] - coefficients @ coefficients.T) / 2


class _Sites:
    """Expectation propagation for a probit likelihood, with one damped parallel update a visit."""

    def __init__(self, signs: np.ndarray) -> None:
        self._signs, self._precisions, self._shifts = signs, np.full(len(signs), 0.3), 0.5 * signs
        self._is_new = True

    def slopes(self, gram: np.ndarray) -> np.ndarray:
        if self._is_new:
            self._is_new = False
            self.slopes(gram)
        precisions, roots = self._precisions, np.sqrt(self._precisions).astype(np.float32)
        inverse = _inverse(gram * roots[:, None] * roots, 1.0)
        # A site with next to no precision would give its cavity as a ratio of rounding errors.
        variances = np.where(
            precisions > 1e-3, (1 / inverse.diagonal() - 1) / precisions, gram.diagonal() / 2
        )
        variances = np.clip(variances, 1e-4, gram.diagonal())
        inverse *= roots[:, None]
        inverse *= roots
        coefficients = inverse @ (self._shifts / precisions).astype(np.float32)
        means = gram @ coefficients - variances * coefficients

        margins = self._signs * means / np.sqrt(1 + variances)
        hazards = np.exp(-(margins**2) / 2 - log_ndtr(margins)) / np.sqrt(2 * np.pi)
        curvatures = np.maximum(hazards * (margins + hazards) / (1 + variances), 1e-9)
        shifts = self._signs * hazards / np.sqrt(1 + variances) + curvatures * means
        self._precisions = 0.3 * precisions + 0.7 * curvatures / (1 - curvatures * variances)
        self._shifts = 0.3 * self._shifts + 0.7 * shifts / (1 - curvatures * variances)
        return (inverse - np.outer(coefficients, coefficients)) / 2


def cholesky(matrix: np.ndarray, ridge: float) -> np.ndarray:
    """The lower factor of matrix + ridge·I. Where rounding has left that indefinite, the ridge is raised."""
    (factorise,) = get_lapack_funcs(("potrf",), (matrix,))
    for extra in np.finfo(matrix.dtype).eps * np.trace(matrix) * np.array([0, 0.1, 3, 100]):
        shifted = matrix.T.copy(order="F")
        shifted[np.diag_indices(len(shifted))] += ridge + extra
        factor, failed = factorise(shifted, lower=True, overwrite_a=True)
        if not failed:
            return factor
    raise RunError("The kernel overflowed, so there is no model. Check the weights and targets for errors.")


def _inverse(matrix: np.ndarray, ridge: float) -> np.ndarray:
    (invert,) = get_lapack_funcs(("trtri",), (matrix,))
    factor = invert(cholesky(matrix, ridge), lower=True, overwrite_c=True)[0]
    return factor.T @ factor
