"""The warm-up: the planner explores until the groups are worth handing to an agent."""

from contextlib import nullcontext

import gymnasium as gym
from tqdm.auto import tqdm

from voi_torch.abstraction import StateAbstraction, raw
from voi_torch.abstraction.diagnosis import Verdict
from voi_torch.chains.states import read_count
from voi_torch.encoders import Encoder
from voi_torch.exploration import stopping
from voi_torch.exploration.audit import Audit
from voi_torch.wrappers.players import Player, VectorSource
from voi_torch.wrappers.spaces import Actions

_FIRST_FIT = 375
_LONGEST_EPISODE, _EPISODES = 1000, 10
#: Fewer steps than this hold too few episodes to be worth setting aside.
_LEAST_AUDIT = 500


def most_steps(abstraction: StateAbstraction) -> int:
    """Return the default limit on exploring. Only among discrete states can all pairs be tried."""
    encoder = raw.encoder_of(abstraction)
    return stopping.MAX_STEPS if encoder.settled and not encoder.continuous else stopping.PATIENCE


def warm_up(
    source: gym.Env | VectorSource,
    abstraction: StateAbstraction,
    actions: Actions,
    steps: int | None = None,
    *,
    until_ready: bool = False,
    seed: int = 0,
    progress: bool | None = True,
) -> int:
    """Let the planner act in ``source``, count what happens, refit, and play the result.

    If nothing has been counted yet, an adaptive encoder is fitted again and again as the data
    grow, and all steps so far are recounted in its new states. If the result falls short
    only for want of steps, and some are left, it explores on.

    Args:
        source: One environment or many. It is reset first, and left in mid-episode.
        abstraction: Explores and counts. Its encoder reads the observations.
        actions: The numbering of the source's actions.
        steps: Transitions to collect, rounded up to a whole step of all environments.
            The last tenth goes to the audit. ``None`` is ``most_steps`` with ``until_ready``.
        until_ready: Stop early once the abstraction is warmed up.
        seed: Seeds the first reset.
        progress: Show a progress bar. ``None`` shows it only on a terminal.

    Returns:
        The number of transitions counted.
    """
    until_ready |= steps is None
    if steps is not None and not read_count(steps, "The warm-up's steps"):
        return 0
    if not abstraction.training:
        raise RuntimeError("A frozen abstraction cannot warm up. Call its train() first.")
    player = Player.of(source, abstraction, actions, seed, True)
    player.reset(seed)
    reserve = min((steps or 0) // 10, stopping.AUDIT_STEPS)
    reserve *= reserve >= _LEAST_AUDIT and abstraction.objective != "dynamics"
    limit, done = None if steps is None else steps - reserve, 0
    room = max(stopping.AUDIT_STEPS, _LONGEST_EPISODE * player.width)
    hide, total = None if progress is None else not progress, None if until_ready else steps
    with tqdm(total=total, desc="Warm-up", unit="step", leave=False, disable=hide) as bar:
        while True:
            done = _explore(player, done, limit, until_ready, bar)
            spent = done >= (limit or most_steps(abstraction))
            if steps is None:
                done += audit(player, room)
            else:
                done += audit(player, min(steps - done, room), use_all=spent)
            if spent or done >= (limit or most_steps(abstraction)):
                break
            if abstraction.diagnose().verdict is not Verdict.RAN_OUT:
                return done
            abstraction.explore_on()
        if steps is not None and done < steps:  # There was no plan to spend the reserve on.
            done = _explore(player, done, steps, False, bar)
    return done


def _explore(player: Player, done: int, steps: int | None, until_ready: bool, bar: tqdm) -> int:
    """Explore until ``done`` reaches ``steps`` at the latest, refit, and return ``done``."""
    abstraction, encoder = player.abstraction, player.encoder
    limit = steps or most_steps(abstraction)
    next_fit = _next_fit(done, limit, encoder)
    while done < limit:
        done += player.step()
        if done - bar.n >= 64:
            bar.update(min(done, limit) - bar.n)
        trusted = player.history is None or encoder.settled
        if until_ready and trusted and abstraction.warmed_up:
            break
        if player.history is not None and (done >= next_fit or player.history.full):
            player.fit(final=done >= limit)
            if steps is None and most_steps(abstraction) > done:
                limit = most_steps(abstraction)
            next_fit = _next_fit(done, limit, encoder)
            if player.history is not None and (player.history.full or next_fit > limit):
                player.history = None
        # Without a time limit, an agent in a trap would see nothing else.
        if player.steps_since_end >= max(_LONGEST_EPISODE, done // 4):
            player.reset(None)
    if player.fits:
        encoder.settle()
    player.fits, player.history = False, None
    abstraction.refit()
    return done


def audit(player: Player, room: int, use_all: bool = False) -> int:
    """Play the reduced MDP's policy beside a random one, and return the steps taken.

    The ids stay as they are, and the abstraction keeps the returns for its diagnosis.

    Args:
        room: The most steps. Unless ``use_all``, it stops when the episodes tell enough.
    """
    abstraction, done = player.abstraction, 0
    if room <= 0 or (prepared := abstraction.prepare_audit()) is None:
        return 0
    # Episodes are followed as far as the discount looks ahead, or further if they end and there
    # is room for enough of them.
    longest = max(round(2 / (1 - abstraction.discount)), 10)
    if player.ends:
        longest = max(longest, room // max(player.width, _EPISODES))
    longest = min(longest, _LONGEST_EPISODE)
    player.audit = episodes = Audit(
        *prepared, longest, player.time_limit, use_all, abstraction.steps
    )
    auto_refit, abstraction.auto_refit = abstraction.auto_refit, False
    try:
        with nullcontext() if player.counting else player.encoder.frozen():
            while done < room and not (episodes.decided and episodes.idle):
                if episodes.idle:
                    player.reset(None)
                done += player.step()
    finally:
        abstraction.auto_refit, player.audit = auto_refit, None
    if (returns := episodes.result()) is not None:
        abstraction.note_returns(returns)
    return done


def check_plan(
    source: gym.Env | VectorSource,
    abstraction: StateAbstraction,
    actions: Actions,
    steps: int,
    seed: int,
    counting: bool,
) -> None:
    """Do only the audit, in at most ``steps`` steps."""
    player = Player.of(source, abstraction, actions, seed, counting)
    player.reset(seed)
    player.ends = True
    audit(player, steps)


def _next_fit(done: int, limit: int, encoder: Encoder) -> int:
    """Return the step of the encoder's next fit, which lies past the limit if there is none."""
    if not (encoder.settled and encoder.continuous):
        step = max(_FIRST_FIT, done * 3 // 2)
        return step if step < 0.8 * limit else limit
    # Cells are last placed half way, so that the explorer gets to try them.
    step = max(limit // 2, 1)
    while step // 2 >= max(_FIRST_FIT, done * 5 // 4):
        step //= 2
    return step if step > done else limit + 1
