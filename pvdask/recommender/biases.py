"""How far each item and each user lies from the mean rating."""

import numpy as np

from pvdask.data.block import Block
from pvdask.parallel import tasks
from pvdask.recommender.ratings import Ratings, add_up, row_sums, with_values

# A bias is shrunk as if it had this many more ratings, all average.
_PRIOR = 5.0
_ROUNDS = 4


def fit_item_biases(ratings: Ratings) -> np.ndarray:
    """Users' biases are not kept: they follow from these and the user's ratings."""
    biases = np.zeros(len(ratings.item_counts))
    for number in range(_ROUNDS):
        excess = add_up(ratings.by_user, "sum-biases", _excess, tasks.broadcast(biases), number > 0)
        biases = excess / (ratings.item_counts + _PRIOR)
    return biases


def less_item_biases(block: Block, item_biases: np.ndarray) -> Block:
    return with_values(block, block.values - item_biases[block.indices])


def user_biases(block: Block, item_biases: np.ndarray) -> np.ndarray:
    return row_sums(less_item_biases(block, item_biases)) / (block.row_counts + _PRIOR)


def _excess(block: Block, item_biases: np.ndarray, less_users: bool) -> np.ndarray:
    own = np.repeat(user_biases(block, item_biases), block.row_counts) if less_users else 0
    return np.bincount(block.indices, block.values - own, block.n_columns)
