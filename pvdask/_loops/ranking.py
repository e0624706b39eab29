"""The ranker's loops: its Gram matrix, each user's best items, and what each event adds to a score.

A user's events come as (indptr, items, inputs, strengths, tail strengths), where `inputs` are rows of the
ridge's weights, or −1. The model comes as (weights, head places, head factors, the neighbours' three arrays,
tail factors), with a place and two factors for each item. Items that nobody has had come as (those items,
each item's place among them, their latent factors, the inputs' latent factors).
"""

import numpy as np

from pvdask._loops.gaussian import dot
from pvdask._loops.jit import jit, jit_part

Events = tuple[np.ndarray, ...]
Links = tuple[np.ndarray, ...]


@jit
def add_gram(
    indptr: np.ndarray,
    inputs: np.ndarray,
    input_indptr: np.ndarray,
    users: np.ndarray,
    weights: np.ndarray,
    gram: np.ndarray,
) -> None:
    """Add the upper triangle of XᵀWX for a binary X, given by row and by column.

    Going by column keeps one row of the result in the first cache.
    """
    cursors = indptr[:-1].copy()
    for column in range(len(gram)):
        sums = gram[column]
        for place in range(input_indptr[column], input_indptr[column + 1]):
            user = users[place]
            weight = weights[user]
            for entry in range(np.uint64(cursors[user]), np.uint64(indptr[user + 1])):
                sums[np.uint32(inputs[entry])] += weight
            cursors[user] += 1


@jit
def best_unseen(
    events: Events,
    links: Links,
    new: Links,
    head: np.ndarray,
    priors: np.ndarray,
    by_popularity: np.ndarray,
    seen_indptr: np.ndarray,
    seen: np.ndarray,
    count: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's best items and their scores, or −1 where there are too few.

    An item whose prior is negative is barred, and `by_popularity` lists the others. A prior breaks ties.
    Only the head, the new items, the events' neighbours and the most popular are looked at.
    """
    indptr, items, inputs, strengths, tail_strengths = events
    weights, places, head_factors, neighbour_indptr, neighbours, similarities, tail_factors = links
    new_items, new_places, new_factors, input_factors = new
    taste = np.empty(input_factors.shape[1], np.float32)
    best = np.full((len(indptr) - 1, count), -1, np.int64)
    scores = np.full((len(indptr) - 1, count), -np.inf, np.float32)
    dense, sparse = np.empty(len(head), np.float32), np.zeros(len(priors), np.float32)
    candidates, listed = np.empty(len(priors), np.int32), np.full(len(priors), -1, np.int32)
    for row in range(len(best)):
        for entry in range(seen_indptr[row], seen_indptr[row + 1]):
            listed[seen[entry]] = row
        n = 0
        for likely in (head, new_items, by_popularity[: count + seen_indptr[row + 1] - seen_indptr[row]]):
            for item in likely:
                if listed[item] != row:
                    listed[item], candidates[n], sparse[item] = row, item, 0
                    n += 1
        dense.fill(0)
        taste.fill(0)
        for entry in range(indptr[row], indptr[row + 1]):
            if inputs[entry] >= 0:
                item_weights, strength = weights[inputs[entry]], strengths[entry]
                for place in range(len(dense)):
                    dense[place] += strength * np.float32(item_weights[place])
                for factor in range(len(taste)):
                    taste[factor] += strength * input_factors[inputs[entry], factor]
            if tail_strengths[entry] > 0:
                for link in range(neighbour_indptr[items[entry]], neighbour_indptr[items[entry] + 1]):
                    item = neighbours[link]
                    if listed[item] != row:
                        listed[item], candidates[n], sparse[item] = row, item, 0
                        n += 1
                    sparse[item] += tail_strengths[entry] * similarities[link]
        for item in candidates[:n]:
            score = priors[item] + sparse[item] * tail_factors[item]
            if places[item] >= 0:
                score += dense[places[item]] * head_factors[item]
            elif new_places[item] >= 0 and priors[item] >= 0:
                score += dot(taste, new_factors[new_places[item]])
            if priors[item] >= 0 and score > scores[row, count - 1]:
                _insert(item, score, best[row], scores[row])
    return best, scores


@jit
def explain_pairs(
    events: Events, links: Links, new: Links, rows: np.ndarray, targets: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each pair's score less its prior, the `count` items that add most to it or −1, and what they add."""
    indptr, items, inputs, strengths, tail_strengths = events
    weights, places, head_factors, neighbour_indptr, neighbours, similarities, tail_factors = links
    _, new_places, new_factors, input_factors = new
    totals = np.zeros(len(rows), np.float32)
    reasons, shares = np.full((len(rows), count), -1, np.int64), np.zeros((len(rows), count), np.float32)
    for pair in range(len(rows)):
        target = targets[pair]
        for entry in range(indptr[rows[pair]], indptr[rows[pair] + 1]):
            share = np.float32(0)
            if inputs[entry] >= 0 and places[target] >= 0:
                weight = np.float32(weights[inputs[entry], places[target]])
                share = strengths[entry] * weight * head_factors[target]
            elif inputs[entry] >= 0 and new_places[target] >= 0:
                share = strengths[entry] * dot(input_factors[inputs[entry]], new_factors[new_places[target]])
            elif tail_strengths[entry] > 0:
                low, high = neighbour_indptr[items[entry]], neighbour_indptr[items[entry] + 1]
                while high - low > 1:
                    middle = (low + high) // 2
                    low, high = (low, middle) if neighbours[middle] > target else (middle, high)
                if low < high and neighbours[low] == target:
                    share = tail_strengths[entry] * similarities[low] * tail_factors[target]
            totals[pair] += share
            if tail_strengths[entry] > 0 and share > shares[pair, count - 1]:
                _insert(items[entry], share, reasons[pair], shares[pair])
    return totals, reasons, shares


@jit_part
def _insert(item: int, score: float | np.floating, items: np.ndarray, scores: np.ndarray) -> None:
    """Into a descending list, whose last member drops out. Ties go to the earlier."""
    place = len(items) - 1
    while place > 0 and scores[place - 1] < score:
        items[place], scores[place] = items[place - 1], scores[place - 1]
        place -= 1
    items[place], scores[place] = item, score
