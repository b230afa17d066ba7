"""Which clusters are one hidden state, by the solver's model of counts."""

import numpy as np
import torch
from torch import Tensor

from voi_torch.aggregator import aggregate
from voi_torch.latent.sample import Sample, sums
from voi_torch.latent.terms import count_terms
from voi_torch.mdp.counts import TransitionCounts

#: A cluster can be reached on purpose if some class and action lead to it this often.
_USUAL = 0.2
#: Two distributions of outcomes clash if they have less than this in common.
_LEAST_OVERLAP = 0.25
#: Clusters within this share of the usual distance between classes may differ by noise alone.
_NEAR = 0.6


def merge(sample: Sample, cluster: Tensor, centres: Tensor, seed: int) -> Tensor:
    """Return the class of each cluster, given the ``cluster`` of each point."""
    if (n := int(cluster.max()) + 1) == 1:
        return cluster[:1]
    counts, (before, after) = TransitionCounts(n, sample.n_actions), sample.ends(cluster)
    counts.observe(before, sample.actions, sample.rewards, after, sample.terminated)
    terms = count_terms(counts.experience()[1], with_rewards=True)
    terms = [term.with_rows(term.rows.to_device(cluster.device)) for term in terms]
    classes = aggregate(terms, start=np.arange(n), max_groups=n, effort=8, seed=seed).labels
    # The evidence forgives one action in ten, but that may be the only way on.
    remote = _remote(centres, cluster.bincount(), classes)
    while (apart := remote & _unconfirmed(sample, cluster, classes)).any():
        own = n + torch.arange(n, device=classes.device)
        classes = own.where(apart, classes).unique(return_inverse=True)[1]
        remote &= ~apart
    return classes


def _remote(centres: Tensor, sizes: Tensor, classes: Tensor) -> Tensor:
    """Find the clusters that lie nearly as far from their class's largest as classes lie apart."""
    distances, same = (
        torch.cdist(centres, centres).fill_diagonal_(0),
        classes == classes.unsqueeze(1),
    )
    largest = (same * sizes).argmax(1)
    heads = largest.unique()
    gaps = distances[heads][:, heads].fill_diagonal_(torch.inf).amin(1)
    reach = _NEAR * gaps.median() if len(heads) > 1 else 0
    return distances.gather(1, largest.unsqueeze(1))[:, 0] > reach


def _unconfirmed(sample: Sample, cluster: Tensor, classes: Tensor) -> Tensor:
    """Find the usual clusters in which some action has not led where it does in their class."""
    n, n_actions = len(classes), sample.n_actions
    own, shared = sample.pairs(cluster), sample.pairs(classes[cluster])
    arrivals = cluster[sample.after]
    own_tries, tries = _ties(own), _ties(shared)
    usual = arrivals[_ties(shared * n + arrivals) >= _USUAL * (tries + 1)].bincount(minlength=n) > 0
    starts = cluster[sample.before[sample.before != sample.after.roll(1)]]
    usual |= starts.bincount(minlength=n) >= _USUAL * (len(starts) + 1)

    own_hits, hits = (_ties(pairs * n + classes[arrivals]) for pairs in (own, shared))
    elsewhere = (hits - own_hits) / (tries - own_tries).clamp(min=1)
    overlaps = sums(elsewhere.minimum(own_hits / own_tries) / own_hits, own, n * n_actions)
    return usual & (overlaps.view(n, n_actions) < _LEAST_OVERLAP).any(1)


def _ties(keys: Tensor) -> Tensor:
    """Return how many of the keys equal each one."""
    _, inverse, counts = keys.unique(return_inverse=True, return_counts=True)
    return counts[inverse]
