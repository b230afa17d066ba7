"""Clusters of points: Gaussians that share one covariance, in whose units all distances are."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from voi_torch.latent.sample import means

#: Clusters lie at least this many deviations apart. Cuts through a flat density give 3.5.
_GAP = 4.0
#: A cluster with this much more variance than chance gives it may be two states.
_WIDE = 1.5
#: No deviation counts as smaller than this, in points that span a range of about 1.
_LEAST_DEVIATION = 0.005
#: A direction with less than this share of the largest variance holds only rounding.
_FLAT = 1e-5
_BLOCK = 2**22


def nearest(z: Tensor, centres: Tensor) -> Tensor:
    half_norms = centres.square().sum(1) / -2
    blocks = z.split(max(_BLOCK // len(centres), 1))
    return torch.cat([torch.addmm(half_norms, block, centres.T).argmax(1) for block in blocks])


def excess(distances: Tensor, noise: Tensor, width: int) -> Tensor:
    """Return by how much squared distances between means exceed those within a cluster.

    Args:
        noise: The variance of each axis of the differences, from sampling alone.
    """
    # Two single points get no more allowance than one has beside a full cluster.
    allowance = 5 * (2 * width) ** 0.5 * noise.clamp(max=1)
    return distances - noise * width - allowance - _GAP**2


def noise_units(z: Tensor, labels: Tensor) -> Tensor:
    """Return the matrix that makes the spread within labels 1 in each direction that varies."""
    offsets, centred = z - means(z, labels)[labels], z - z.mean(0)
    freedom = max(len(z) - len(labels.unique()), 1)
    squares, directions = torch.linalg.eigh((offsets.T @ offsets).double() / freedom)
    spreads = (((centred.T @ centred).double() @ directions) * directions).sum(0) / len(z)
    varies = spreads >= _FLAT * spreads.max()
    return (directions / (squares + _LEAST_DEVIATION**2).sqrt())[:, varies].float()


def cut(z: Tensor, n_cells: int) -> Tensor:
    """Label shuffled points by cells that cover both the crowded places and the remote ones."""
    centres = z[: (n_cells + 1) // 2].unique(dim=0)
    distances, norms = (z - centres[nearest(z, centres)]).square().sum(1), z.square().sum(1)
    remote = []
    for _ in range(n_cells // 2):
        remote.append(point := z[distances.argmax(0, keepdim=True)])
        distances = distances.minimum(
            torch.addmv(norms + point.square().sum(), z, point[0], alpha=-2)
        )
    return _settled(z, nearest(z, torch.cat([centres, *remote])))


def join(z: Tensor, labels: Tensor) -> Tensor:
    """Join cells for as long as any two are closer than clusters can be."""
    while True:
        scaled = z @ noise_units(z, labels)
        centres, sizes = means(scaled, labels).double(), labels.bincount().double()
        target = _joined(centres, sizes)
        if int(target.max()) + 1 == len(sizes):
            return labels
        labels = _settled(scaled, target[labels])


def halve_wide(z: Tensor, labels: Tensor) -> Tensor:
    """Cut each cluster that is clearly wider than the noise, 1, across its longest axis."""
    offsets = z - means(z, labels)[labels]
    axes = means(offsets * offsets.square().sum(1, keepdim=True), labels)
    for _ in range(12):
        along = (offsets * normalize(axes)[labels]).sum(1, keepdim=True)
        axes = means(offsets * along, labels)
    wide = axes.norm(dim=1) > _WIDE * (1 + (z.shape[1] / labels.bincount()).sqrt()) ** 2
    return _settled(z, 2 * labels + (wide[labels] & (along[:, 0] > 0)), n_updates=4)


def _joined(centres: Tensor, sizes: Tensor) -> Tensor:
    """Let each cell join the closest larger one, if that is close and joins no other itself."""
    order = torch.arange(len(sizes), device=sizes.device)
    noise = 1 / sizes + 1 / sizes.unsqueeze(1)
    distances = torch.cdist(centres, centres) ** 2
    close = excess(distances, noise, centres.shape[1]) < 0
    ranks = sizes.argsort(stable=True).argsort()
    close &= ranks > ranks.unsqueeze(1)
    best = (distances - noise * centres.shape[1]).where(close, torch.inf).argmin(1)
    stays = ~close.any(1)
    return torch.where(stays | ~stays[best], order, best).unique(return_inverse=True)[1]


def _settled(z: Tensor, labels: Tensor, n_updates: int = 2) -> Tensor:
    for _ in range(n_updates):
        labels = nearest(z, means(z, labels.unique(return_inverse=True)[1]))
    return labels.unique(return_inverse=True)[1]
