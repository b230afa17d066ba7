"""Which entries of an observation matter: those that actions move, and those that predict."""

import math

import torch
from scipy.special import chdtri, stdtrit
from torch import Tensor

from voi_torch.latent.sample import Sample, held_out_fit, means, standardised, sums, whitening

#: The chance that a test keeps any entry that does not matter.
_FALSE_ALARMS = 1e-3
_N_PARENTS, _N_CONTEXTS, _N_TARGETS, _N_CHUNKS = 6, 128, 4, 64
#: Variances below this share of an entry's own are rounding.
_ROUNDING = 1e-4
#: An entry follows the moved ones if they explain this share of what the others cannot.
_FOLLOWS = 0.25
#: An entry is confined if this share of its variance lies in a class this small.
_CONFINED, _SMALL_CLASS = 0.7, 0.1
_BLOCK, _TESTED_NUMBERS = 2**21, 2**24


class Entries:
    """Tests of the entries of a sample's points.

    Each entry is first regressed on its *parents*, the few entries that best predict it one step
    ahead. What remains is new at each step, so that slow distractors cannot pass a test by luck.
    """

    def __init__(self, sample: Sample) -> None:
        self.sample, n = sample, len(sample)
        # Entries lie along the first axis, where they can be gathered quickly.
        both = standardised(sample.points[torch.cat([sample.before, sample.after])])
        self._x, self._y = (standardised(half).T.contiguous() for half in both.split(n))
        self._gram, self._lagged = self._x @ self._x.T / n, self._y @ self._x.T / n
        self._all = torch.arange(len(self._x), device=self._x.device)
        width = max(_BLOCK // len(self._all) // _N_PARENTS, 1)
        self._parents = torch.cat([self._choose_parents(block) for block in self._all.split(width)])

    @classmethod
    def of(cls, sample: Sample) -> Entries:
        """Return the tests on as many of the first steps as can be afforded."""
        return cls(sample.head(_TESTED_NUMBERS // (sample.points.shape[1] + sample.n_actions)))

    def moved(self) -> Tensor:
        """Return whether actions move each entry, at once or through other entries."""
        moved = torch.cat([self._moved_at_once(block) for block in self._blocks(self._all)])
        while moved.any() and not moved.all() and (more := self._followers(moved)).any():
            moved |= more
        return moved

    def predictive(self, labels: Tensor, targets: Tensor, tested: Tensor) -> Tensor:
        """Return whether each entry says more about a step than its action and label do.

        Slopes are fitted on every second stretch of steps and tested on the others, and then the
        other way round.

        Args:
            labels: Of the points.
            targets: What the points hold that is to be predicted, beside rewards and endings.
            tested: The entries to test.
        """
        s, found = self.sample, torch.zeros_like(tested)
        pairs = s.pairs(labels).unique(return_inverse=True)[1]
        chunks = torch.arange(len(s), device=pairs.device) * _N_CHUNKS // len(s)
        own, other = 2 * pairs + chunks % 2, 2 * pairs + 1 - chunks % 2
        errors, following = (x - means(x, own)[own] for x in (s.outcomes, targets[s.after]))
        if following.shape[1]:
            following = following @ whitening(following, _ROUNDING, _N_TARGETS)
        least = -stdtrit(_N_CHUNKS // 2 - 1, _FALSE_ALARMS / len(tested) / 3)
        for block in self._blocks(tested.nonzero()[:, 0]):
            x = self._x[block].T
            x = x - means(x, own)[own]
            for target in (errors[:, :1], errors[:, 1:], following):
                if target.numel() and target.square().mean() > _ROUNDING / 100:
                    products = x.unsqueeze(2) * target.unsqueeze(1)
                    slopes = sums(products, own, int(own.max()) + 2)[other]
                    scores = sums(products.mul_(slopes).sum(2), chunks, _N_CHUNKS)
                    scores = scores.view(_N_CHUNKS // 2, 2, -1)
                    t = scores.mean(0) / (scores.std(0) + 1e-6) * (_N_CHUNKS // 2) ** 0.5
                    # Rare events, such as reaching one goal, fill too few stretches for a high t.
                    noise = means(target.square(), own)[own].unsqueeze(1)
                    variances = sums(slopes.square_().mul_(noise).sum(2) * x * x, chunks % 2, 2)
                    z = scores.sum(0) / (variances.sqrt() + 1e-6)
                    white = (target[1:] * target[:-1]).sum() < 0.1 * target.square().sum()
                    found[block] |= (t.mean(0) > least) | ((t > 2) & (z > least) & white).all(0)
        return found

    def confined(self, labels: Tensor) -> Tensor:
        """Return whether each entry varies only within one small class, which it may tell apart."""
        classes, squares = labels[self.sample.before], self._x.square()
        most, where = sums(squares.T, classes).max(0)
        n_lit = len(classes) ** 2 / squares.square_().sum(1).clamp(min=1)
        shares = classes.bincount()[where] / len(classes)
        unlikely = n_lit * shares.log() < math.log(_FALSE_ALARMS / len(most))
        return (most > _CONFINED * len(classes)) & (shares < _SMALL_CLASS) & unlikely

    def _blocks(self, entries: Tensor) -> tuple[Tensor, ...]:
        size = max(_BLOCK // len(self.sample) // (_N_PARENTS + self.sample.n_actions), 1)
        return entries.split(size) if len(entries) else ()

    def _choose_parents(self, entries: Tensor) -> Tensor:
        """Start with the entry itself, and keep adding the one that explains most of the rest."""
        rows = torch.arange(len(entries), device=entries.device)
        covariances = self._lagged[entries]
        variances, parents = torch.ones_like(covariances), [entries]
        basis: list[Tensor] = []
        for _ in range(min(_N_PARENTS, len(self._all)) - 1):
            last = parents[-1]
            column = self._gram[last] - sum(b * b[rows, last, None] for b in basis)
            size = variances[rows, last, None].clamp(min=_ROUNDING).sqrt()
            basis.append(column / size)
            covariances -= basis[-1] * covariances[rows, last, None] / size
            variances -= basis[-1] ** 2
            parents.append((covariances**2 / variances.clamp(min=_ROUNDING)).argmax(1))
        return torch.stack(parents, 1)

    def _unexplained(self, entries: Tensor, ignored: Tensor | None = None) -> Tensor:
        """Return these entries less what their parents add, unless ``ignored``, ``[k, 2, N]``.

        The second copy is clipped, lest a few jolts, such as a crash, hide what is steady.
        """
        parents = self._parents[entries]
        x, gram = self._x[parents], self._gram[parents.unsqueeze(2), parents.unsqueeze(1)]
        gram.diagonal(dim1=1, dim2=2).add_(_ROUNDING)

        def left(y: Tensor) -> Tensor:
            slopes = torch.linalg.solve_ex(gram, x @ y.mT / len(self.sample)).result
            if ignored is not None:
                slopes *= ~ignored[parents].unsqueeze(2)
            return y - y.mean(2, keepdim=True) - slopes.mT @ x

        new = left(self._y[entries].unsqueeze(1))
        limit = new.abs().mean(2, keepdim=True)
        return torch.cat([new, left(new.clamp(-limit, limit))], 1)

    def _moved_at_once(self, entries: Tensor) -> Tensor:
        """Test whether an action goes with what is new in an entry, alone or times a parent."""
        s, new = self.sample, self._unexplained(entries)
        weights = torch.cat([new, new[:, :1] * self._x[self._parents[entries]]], 1)
        totals = weights @ s.surprises
        variances = weights.square() @ (s.chances * (1 - s.chances)) + _ROUNDING * len(s)
        scores, level = totals**2 / variances, _FALSE_ALARMS / len(self._all) / 2
        best = scores == scores.amax((1, 2), keepdim=True)
        tests = (
            (best, chdtri(1, level / scores[0].numel())),
            (torch.ones_like(best), chdtri(scores[0].numel() - scores.shape[1], level)),
        )
        found = torch.zeros_like(best[:, 0, 0])
        for used, least in tests:
            # The scores flatter entries that are seldom lit. A likelihood ratio does not.
            rows = (((scores * used).sum((1, 2)) > least) & ~found).nonzero()[:, 0]
            logits = (used * totals / variances)[rows].mT @ weights[rows]
            found[rows] = 2 * self._evidence(logits / 2).maximum(self._evidence(logits)) > least
        return found

    def _evidence(self, logits: Tensor) -> Tensor:
        """Return how much likelier the actions are, in nats, given ``[k, A, N]`` more logits."""
        s = self.sample
        taken = logits.gather(1, s.actions.expand(len(logits), 1, -1))[:, 0]
        return (taken - (logits + s.chances.T.log()).logsumexp(1)).sum(1)

    def _followers(self, moved: Tensor) -> Tensor:
        """Find the entries that the moved ones and the action predict on held-out steps."""
        s, x = self.sample, self._x[moved].T
        x = x @ whitening(x, _ROUNDING, min(_N_CONTEXTS, len(s) // (4 * s.n_actions) + 1))
        x, order = torch.nn.functional.pad(x, (0, 1), value=1), s.actions.argsort()
        bases = [
            part @ whitening(part, _ROUNDING) / len(part) ** 0.5
            for part in x[order].split(s.actions.bincount().tolist())
            if len(part)
        ]
        found = torch.zeros_like(moved)
        for block in self._blocks((~moved).nonzero()[:, 0]):
            new = self._unexplained(block, ignored=moved).flatten(0, 1)[:, order]
            left = torch.zeros_like(new[:, 0])
            for basis, part in zip(bases, new.split([len(b) for b in bases], 1), strict=True):
                left += (part.T - held_out_fit(basis, part.T)).square().sum(0)
            total = new.square().sum(1)
            follows = total - left > _FOLLOWS * (total + _ROUNDING / 100 * len(s))
            found[block] = follows.view(-1, 2).any(1)
        return found
