"""The directions that actions move, where every entry mixes them with distractors."""

import torch
from torch import Tensor

from voi_torch.latent.sample import Sample, whitening

_MOST, _N_SHUFFLES, _MARGIN = 64, 4, 1.1


def moved_directions(sample: Sample, z: Tensor, labels: Tensor | None, seed: int) -> Tensor:
    """Return the readouts ``[d, k]`` of what actions move in the points ``z``.

    Each action's effect on the next point is measured in several contexts. The effects span the
    moved directions, and those stand out that are larger than any found with shuffled actions.

    Args:
        labels: Classes of the points to serve as contexts, in place of the directions of ``z``.
    """
    s, whiten = sample, whitening(z, 1e-6, min(_MOST, len(sample) // 20 + 1))
    x, y = s.ends(z @ whiten)
    new = y - x @ (x.T @ y / len(s))
    scales = whitening(new, 1e-6)
    new = new @ scales
    contexts = torch.nn.functional.pad(x, (0, 1), value=1)
    if labels is not None:
        contexts = torch.nn.functional.one_hot(labels[s.before]).float()
        contexts /= contexts.mean(0).sqrt().clamp(min=1e-3)

    def effects(surprises: Tensor) -> Tensor:
        parts = [(contexts * column.unsqueeze(1)).T @ new for column in surprises.T]
        return sum((part.T @ part for part in parts), new.new_zeros(()))

    if not new.shape[1]:
        return whiten[:, :0]
    generator = torch.Generator().manual_seed(seed)
    shuffled = (
        torch.randperm(len(s), generator=generator, device="cpu") for _ in range(_N_SHUFFLES)
    )
    luck = max(torch.linalg.eigvalsh(effects(s.surprises[order]))[-1] for order in shuffled)
    sizes, directions = torch.linalg.eigh(effects(s.surprises))
    # In whitened points, a direction's best readout is the direction itself.
    patterns = torch.linalg.pinv(scales).T @ directions[:, sizes > _MARGIN**2 * luck]
    return whiten @ torch.linalg.qr(patterns).Q
