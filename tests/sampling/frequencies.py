"""Comparing counted outcomes with their exact probabilities, and one-batch pipes to count them in."""

import collections
import math

import torch

import gbpipes as gb


def source(seeds, name="seeds", seed=0, batch_size=None, **columns):
    """An item sampler over lists or tensors, or dicts of them by type. By default it yields one batch."""

    def item_set(key):
        values = [torch.as_tensor(v if key is None else v[key]) for v in (seeds, *columns.values())]
        return gb.ItemSet(tuple(values), names=(name, *columns))

    items = gb.HeteroItemSet({key: item_set(key) for key in seeds}) if isinstance(seeds, dict) else item_set(None)
    return gb.ItemSampler(items, batch_size or max(len(items), 1), seed=seed)


def only(pipe):
    (batch,) = pipe
    return batch


def assert_follows(outcomes, weights):
    """A chi-squared test that fails a right sampler about once in a million. Rare outcomes are pooled."""
    counts, total = collections.Counter(outcomes), sum(weights.values())
    assert all(weights.get(outcome, 0) > 0 for outcome in counts), counts.keys() - weights.keys()
    draws = counts.total()
    cells = [(draws * weights[outcome] / total, counts[outcome]) for outcome in sorted(weights, key=weights.get)]
    pooled = [[0.0, 0]]
    for expected, seen in cells:
        if pooled[-1][0] >= 20:
            pooled.append([0.0, 0])
        pooled[-1] = [pooled[-1][0] + expected, pooled[-1][1] + seen]
    freedom = len(pooled) - 1
    assert freedom > 0, "there are too few draws to tell anything"
    statistic = sum((seen - expected) ** 2 / expected for expected, seen in pooled)
    spread = 2 / (9 * freedom)  # Wilson and Hilferty's approximation of the quantile
    assert statistic < freedom * (1 - spread + 4.75 * math.sqrt(spread)) ** 3, (statistic, freedom)


def successive_draws(sizes, weights, count, replace):
    """The probability of each tuple of counts, in drawing ``count`` things from classes of these sizes and weights."""
    states = {(0,) * len(sizes): 1.0}
    for _ in range(count):
        following = collections.defaultdict(float)
        for taken, probability in states.items():
            masses = [(size - (0 if replace else n)) * weight for size, n, weight in zip(sizes, taken, weights)]
            for i, mass in enumerate(masses):
                if mass:
                    following[(*taken[:i], taken[i] + 1, *taken[i + 1 :])] += probability * mass / sum(masses)
        states = following
    return states
