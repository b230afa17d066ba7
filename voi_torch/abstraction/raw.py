"""Raw observations, which reach an abstraction through its encoder."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from voi_torch._runtime import plain_tensors
from voi_torch.encoders import Encoder, MultiDiscreteEncoder
from voi_torch.encoders.batches import (
    RawSteps,
    chunks,
    column_names,
    length,
    map_leaves,
    on_host,
    plain_batch,
)
from voi_torch.encoders.front import is_condensed
from voi_torch.mdp.steps import read_steps
lazy from voi_torch.abstraction.module import StateAbstraction


def encoder_of(abstraction: StateAbstraction) -> Encoder:
    if not isinstance(abstraction.encoder, Encoder):
        raise TypeError(
            "This abstraction has no Encoder to read observations with. Build it with encoder=."
        )
    return abstraction.encoder


def assign(abstraction: StateAbstraction, observations: Any) -> Tensor:
    like = abstraction.aggregator.psi_like
    if abstraction.encoder is None:
        return abstraction(observations).to(like)
    encoder = encoder_of(abstraction)
    observations = plain_batch(observations, encoder.columns)
    if isinstance(observations, list):
        shape: tuple[int, ...] = (len(observations),)
    else:
        shape = encoder.batch_shape(observations)
        observations = map_leaves(lambda _, x: _flattened(x, len(shape)), observations)
    if not np.prod(shape):
        return like.new_zeros(*shape, abstraction.n_ids)
    with encoder.frozen(), plain_tensors():
        if (posterior := encoder.posterior(observations)) is None:
            psi = abstraction(_encoded(encoder, observations))
        else:
            psi = posterior[0] @ abstraction(posterior[1]).float()
    return psi.to(like).reshape(*shape, -1)


def _flattened(x: Any, n_axes: int) -> Any:
    x = x if isinstance(x, Tensor) else np.asarray(x)
    return x.reshape(int(np.prod(x.shape[:n_axes])), *x.shape[n_axes:])


def read_raw_steps(abstraction: StateAbstraction, before: Any, *columns: Any) -> RawSteps:
    """Check all that is not an observation. The columns are those of ``learn``."""
    actions, rewards, after, terminated, truncated = columns
    names = encoder_of(abstraction).columns or column_names(before)
    before, after = plain_batch(before, names), plain_batch(after, names)
    if (n := length(before)) != length(after) or not n:
        raise ValueError(
            f"There are {n} observations and {length(after)} next ones. Pass one of each a step."
        )
    zeros = np.zeros(n, dtype=np.int64)
    x = read_steps(zeros, actions, rewards, zeros, terminated, truncated, 1, abstraction.n_actions)
    return RawSteps(before, x["action"], x["reward"], after, x["terminated"], x["truncated"])


def learn(abstraction: StateAbstraction, steps: RawSteps, names: tuple[str, ...] | None) -> None:
    """Do ``StateAbstraction.learn``. ``names`` are the columns, if the steps were a DataFrame."""
    encoder = encoder_of(abstraction)
    if encoder.adaptive and not abstraction.steps:
        recount(abstraction, steps, final=True)
    else:
        _count(abstraction, steps)
    encoder.columns = encoder.columns or names
    abstraction.refit()


def recount(
    abstraction: StateAbstraction, steps: RawSteps, final: bool, masks: Sequence[Any] = ()
) -> None:
    """Fit the encoder and count the steps in its states or, if interrupted, change nothing.

    Args:
        masks: The action mask before each step, or ``None`` where there was none.
    """
    encoder, saved = encoder_of(abstraction), copy.deepcopy(abstraction.state_dict())
    try:
        if encoder.learn(steps, final) or not abstraction.steps:
            abstraction.clear()
            _count(abstraction, steps, masks)
    except BaseException:
        abstraction.load_state_dict(saved)
        raise


def _count(abstraction: StateAbstraction, steps: RawSteps, masks: Sequence[Any] = ()) -> None:
    before, after = (_encoded(encoder_of(abstraction), x) for x in (steps.before, steps.after))
    for state, mask in zip(before.tolist(), masks, strict=False):
        if mask is not None:
            abstraction.restrict(state, mask)
    abstraction.observe(before, *steps[1:3], after, *steps[4:])
    if not (isinstance(abstraction.encoder, MultiDiscreteEncoder) or is_condensed(steps.before)):
        abstraction.keep_examples(before, steps.before)
        abstraction.keep_examples(after, steps.after)


def _encoded(encoder: Encoder, observations: Any) -> np.ndarray:
    return np.concatenate([encoder.encode_batch(on_host(x)) for x in chunks(observations)])
