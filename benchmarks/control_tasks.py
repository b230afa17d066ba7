"""The environments of the learning benchmark, each with an exact model to score policies in."""

from collections import Counter
from collections.abc import Callable
from functools import cache

import gymnasium as gym
import numpy as np

from voi_torch.envs import AddDistractor, BlockMDP, Maze

_CARDS = {card: (4 if card == 10 else 1) / 13 for card in range(1, 11)}


def _draw(total: int, ace: int, card: int) -> tuple[int, int]:
    hard = total - 10 * ace + card
    usable = (ace or card == 1) and hard + 10 <= 21
    return hard + 10 * usable, int(usable)


@cache
def _dealer_totals(total: int, ace: int) -> Counter:
    if total >= 17:
        return Counter({total if total <= 21 else 0: 1.0})
    totals: Counter = Counter()
    for card, chance in _CARDS.items():
        for end, share in _dealer_totals(*_draw(total, ace, card)).items():
            totals[end] += chance * share
    return totals


class Blackjack(gym.Env):
    """Gymnasium's Blackjack with numbered observations, and the table that it lacks."""

    def __init__(self) -> None:
        self.game = gym.make("Blackjack-v1", sab=False).unwrapped
        self.observation_space = gym.spaces.Discrete(32 * 11 * 2)
        self.action_space = self.game.action_space
        self.P = {state: {a: [(1.0, state, 0.0, True)] for a in (0, 1)} for state in range(704)}
        self.initial_state_distrib = np.zeros(704)
        for shown, chance in _CARDS.items():
            for first in _CARDS:
                for second in _CARDS:
                    total, ace = _draw(*_draw(0, 0, first), second)
                    share = chance * _CARDS[first] * _CARDS[second]
                    self.initial_state_distrib[self.number((total, shown, ace))] += share
            for total, ace in [(t, a) for t in range(4, 22) for a in (0, 1) if t >= 12 or not a]:
                state = self.number((total, shown, ace))
                ends = _dealer_totals(*_draw(0, 0, shown)).items()
                hands = [(p, *_draw(total, ace, card)) for card, p in _CARDS.items()]
                self.P[state] = {
                    0: [(p, state, float(np.sign(total - end)), True) for end, p in ends],
                    1: [(p, self.number((t, shown, a)), -(t > 21), t > 21) for p, t, a in hands],
                }

    @staticmethod
    def number(observation: tuple[int, int, int]) -> int:
        return (observation[0] * 11 + observation[1]) * 2 + observation[2]

    def reset(self, *, seed=None, options=None):
        observation, info = self.game.reset(seed=seed)
        return self.number(observation), info

    def step(self, action):
        observation, *rest = self.game.step(action)
        return self.number(observation), *rest


def _named(name: str, **options) -> Callable[[int], gym.Env]:
    return lambda seed: gym.make(name, **options)


def _drawn(name: str, shape: Callable[[int], dict]) -> Callable[[int], gym.Env]:
    return lambda seed: gym.make(name, **shape(seed))


#: Each task makes the environment of one seed. The "random" ones differ from seed to seed.
TASKS: dict[str, Callable[[int], gym.Env]] = {
    "Taxi": _named("Taxi-v4"),
    "Rainy Taxi": _named("Taxi-v4", is_rainy=True),
    "FrozenLake": _named("FrozenLake-v1"),
    "FrozenLake 8x8": _named("FrozenLake8x8-v1"),
    "CliffWalking": _named("CliffWalking-v1"),
    "Slippery cliff": _named("CliffWalkingSlippery-v1"),
    "Blackjack": lambda seed: Blackjack(),
    "Four rooms": _named("voi_torch/FourRooms-v0"),
    "Random mazes": _drawn("voi_torch/Maze-v0", Maze.draw_shape),
    "Block MDP": _named("voi_torch/BlockMDP-v0"),
    "Noisy block MDP": _named("voi_torch/NoisyBlockMDP-v0"),
    "Random block MDPs": _drawn("voi_torch/BlockMDP-v0", BlockMDP.draw_shape),
    "Maze with noise": _named("voi_torch/NoisyMaze-v0"),
    "Random mazes with noise": _drawn("voi_torch/NoisyMaze-v0", Maze.draw_shape),
    "Cliff with noise": lambda seed: AddDistractor(gym.make("CliffWalking-v1"), 30),
    "Maze with drift": _named("voi_torch/DriftingMaze-v0"),
    "Random mazes with drift": _drawn("voi_torch/DriftingMaze-v0", Maze.draw_shape),
}

#: Steps of a random policy in the logged data sets. Other tasks get 200,000.
LOGGED_STEPS = {
    "FrozenLake 8x8": 500_000,
    "CliffWalking": 50_000,
    "Blackjack": 100_000,
    "Four rooms": 50_000,
    "Block MDP": 50_000,
}
