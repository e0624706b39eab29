"""Rows go to folds by a hash of their id, so that a row stays where it is as the data grows."""

import hashlib

import numpy as np
import pandas as pd

N_FOLDS = 5
_GATE_SHARES = 10
# Folds are added until this many rows have been held out.
_ENOUGH_HELD_OUT = 900


def hash_ids(ids: np.ndarray, salt: str) -> np.ndarray:
    key = hashlib.sha256(salt.encode()).hexdigest()[:16]
    return pd.util.hash_array(np.asarray(ids, dtype=object), hash_key=key, categorize=False)


def in_gate(ids: np.ndarray) -> np.ndarray:
    """The rows on which a registry's versions are compared. No seed moves them."""
    return hash_ids(ids, "gate") % _GATE_SHARES == 0


def in_sample(ids: np.ndarray, count: int, seed: int) -> np.ndarray:
    sampled = np.zeros(len(ids), bool)
    sampled[np.argsort(hash_ids(ids, f"sample {seed}"), kind="stable")[:count]] = True
    return sampled


def held_out_folds(ids: np.ndarray, seed: int) -> list[np.ndarray]:
    """For each fold, which rows it holds out. Every fold leaves some to train on."""
    numbers = hash_ids(ids, f"folds {seed}") % N_FOLDS
    folds: list[np.ndarray] = []
    for number in range(N_FOLDS):
        held = numbers == number
        if 0 < held.sum() < len(ids) and sum(fold.sum() for fold in folds) < _ENOUGH_HELD_OUT:
            folds.append(held)
    return folds


def draw_rows(n_rows: int, count: int, seed: int) -> np.ndarray:
    """A boolean array that is true at `count` rows. With one seed, fewer are a subset of more."""
    return np.random.default_rng(seed).permutation(n_rows) < count
