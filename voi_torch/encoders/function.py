"""An encoder made from the user's own function."""

from collections.abc import Callable
from typing import Any

from voi_torch.encoders.base import MAX_STATES, Encoder, describe
from voi_torch.encoders.bounds import Bounds
from voi_torch.encoders.discrete import DiscreteEncoder
from voi_torch.encoders.lookup import LookupEncoder
from voi_torch.pickling import public


@public("voi_torch.encoders")
class FunctionEncoder(Encoder):
    """Give observations the same state when ``function`` gives them the same value.

    Args:
        function: Takes one observation. An ``nn.Module`` is saved with the encoder.
        n_states: If given, the function returns the state itself, from 0 to ``n_states - 1``.
            Otherwise it may return any number, string, array or tuple, and these are numbered
            as they appear.
        max_states: The limit on distinct values when ``n_states`` is not given.

    Attributes:
        bounds: If set, observations outside them are refused before the function sees them.
    """

    def __init__(
        self,
        function: Callable[[Any], Any],
        n_states: int | None = None,
        *,
        max_states: int = MAX_STATES,
    ) -> None:
        super().__init__()
        self.function = function
        self.numbering: Encoder = (
            LookupEncoder(max_states)
            if n_states is None
            else DiscreteEncoder(n_states, noun="State")
        )
        self.n_states = self.numbering.n_states
        self.bounds: Bounds | None = None

    @property
    def fixed(self) -> bool:
        return self.numbering.fixed

    def encode(self, observation: Any) -> int:
        if self.bounds is not None:
            self.bounds.check(observation)
        value = self.function(observation)
        try:
            return self.numbering.encode(value)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"The encoder gave {describe(value)} for observation {describe(observation)}. "
                f"{error}"
            ) from None

    def _arguments(self) -> dict[str, Any]:
        return {"function": self.function}  # Its numbering is kept as a submodule.

    def _pickled(self) -> dict[str, Any] | None:
        return None if self.bounds is None else self.bounds.arguments()

    def _unpickle(self, state: dict[str, Any] | None) -> None:
        self.bounds = None if state is None else Bounds(**state)
