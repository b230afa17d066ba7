"""From a point to its hidden state, by the nearest cluster."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from voi_torch.latent.clusters import excess

#: A centre that rests on fewer points than this still follows new ones.
_SETTLED = 16


@dataclass
class Codebook:
    """Clusters, in the units of their noise. They lie on the host, where they grow point by point.

    Attributes:
        centres: ``[c, w]``.
        sizes: How many points each centre is the mean of, ``[c]``.
        states: The state of each cluster, ``[c]``.
    """

    centres: Tensor
    sizes: Tensor
    states: Tensor
    _operands: dict[torch.device, tuple[Tensor, Tensor]] = field(default_factory=dict, init=False)

    def scores(self, z: Tensor) -> Tensor:
        """Return the log likelihood of each cluster, less a constant in each row, ``[B, c]``."""
        if z.device not in self._operands:
            # A mean of few points carries their noise, and so lies further from everything.
            offsets = (self.centres.shape[1] / self.sizes - self.centres.square().sum(1)) / 2
            self._operands[z.device] = offsets.to(z.device), self.centres.to(z.device)
        offsets, centres = self._operands[z.device]
        return torch.addmm(offsets, z, centres.T)

    def absorb(self, z: Tensor, most: int) -> int:
        """Return the state of a point on the host. One that lies far from all founds a new one."""
        score, cluster = self.scores(z.unsqueeze(0))[0].max(0)
        i, width = int(cluster), len(z)
        size = float(self.sizes[i])
        distance, noise = z @ z - 2 * score + width / size, 1 + 1 / self.sizes[i]
        if excess(distance, noise, width) > 0 and (state := int(self.states.max()) + 1) < most:
            self.centres = torch.cat([self.centres, z.unsqueeze(0)])
            self.sizes = torch.cat([self.sizes, self.sizes.new_ones(1)])
            self.states = torch.cat([self.states, self.states.new_full((1,), state)])
            self._operands.clear()
            return state
        if size < _SETTLED:
            self.sizes[i] += 1
            self.centres[i] += (z - self.centres[i]) / (size + 1)
            self._operands.clear()
        return int(self.states[i])
