"""Keep the states where journeys end in groups of their own."""

from collections.abc import Callable

from torch import Tensor

from voi_torch.solver.choice import Choice
from voi_torch.solver.problem import Problem, group_totals
from voi_torch.solver.regroup import close_gaps, merge_down
from voi_torch.solver.search import place_weightless


class Ends:
    """Shares the groups between the ends of journeys and the ordinary states.

    Distortion alone would put a state that mostly leads to an end in that end's group, which then
    no longer absorbs, and would merge rare ends.

    Args:
        problem: The chain, in which the ends absorb.
        marked: The ends, ``[1, n]``. A batch has none.
        capacity: The most groups in all.
        budget: The most groups for the ordinary states; below ``capacity`` if there are ends.

    Attributes:
        others: The problem in which the ends have no weight.
    """

    def __init__(self, problem: Problem, marked: Tensor | None, capacity: int, budget: int) -> None:
        self.problem, self.others, self.capacity, self.budget = problem, problem, capacity, budget
        self.marked = problem.weights < 0 if marked is None else marked
        self.exist = marked is not None
        if self.exist:
            weights = problem.weights * ~self.marked
            self.others = Problem(weights / weights.sum(1, keepdim=True), problem.terms)

    def select(self, members: Tensor) -> Ends:
        if len(members) == self.problem.batch:
            return self
        return Ends(self.problem.select(members), None, self.capacity, self.budget)

    def around(
        self, fit: Callable[[Problem, int, Tensor | None], Choice], start: Tensor | None
    ) -> Choice:
        """Call ``fit(problem, n_groups, start)`` for the ordinary states, and add the ends."""
        if not self.exist:
            return fit(self.others, self.budget, start)
        found = fit(self.others, self.budget, None if start is None else self._ordinary(start))
        return found._replace(labels=self.attach(found.labels))

    def attach(self, labels: Tensor) -> Tensor:
        """Give each end a new group. If those run out, the lightest ends share the last."""
        if not self.exist:
            return labels
        labels = self._ordinary(labels)
        rank = (self.problem.weights * self.marked).argsort(descending=True, stable=True).argsort()
        own = (labels.amax(1, keepdim=True) + 1 + rank).clamp_(max=self.capacity - 1)
        return own.where(self.marked, labels)

    def _ordinary(self, labels: Tensor) -> Tensor:
        """Number the groups of the ordinary states without gaps, within their budget."""
        m = int(labels.max()) + 1
        alpha = group_totals(self.others.weights, labels, m)
        labels = labels.where(alpha.gather(1, labels) > 0, place_weightless(self.others, labels, m))
        if alpha.count_nonzero(1).max() <= self.budget:
            return close_gaps(alpha).gather(1, labels)
        return merge_down(self.others, labels, m, self.budget)
