"""The methods by which PyTorch, ``pickle`` and ``copy`` save and load an abstraction."""

from typing import Any

from torch import Tensor

from voi_torch.abstraction import saving
from voi_torch.abstraction.parts import Parts
from voi_torch.mdp.saved import section
lazy from voi_torch.abstraction.module import StateAbstraction  # It derives from this class.

_REBUILT = (
    *("counts", "_settings", "_fit", "_partition", "_table"),
    *("_actor", "_model", "_hooks", "_guards"),
    *("_next", "_returns", "_examples", "_lock", "given"),
)


class Persistence(Parts):
    def __getstate__(self) -> dict[str, Any]:
        """Pickle and copy what was learned as the versioned state, which later releases read."""
        s, state = self._settings, super().__getstate__()
        for name in _REBUILT:
            del state[name]
        state["_modules"] = {**self._modules, "aggregator": None}
        arguments = {
            "n_states": self.n_states,
            "n_actions": self.n_actions,
            "max_groups": self.max_groups,
            "objective": s.objective,
            "discount": s.discount,
            "tolerance": s.tolerance,
            "lag": s.lag,
            "features": s.features,
            "forgetting": self.counts.forgetting,
        }
        saved, like = self._saved(), self.aggregator.psi_like
        return {"arguments": arguments, "saved": saved, "like": like, "module": state}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "saved" not in state:
            raise ValueError(
                "This pickle is from voi-torch 0.1. Load it with that release, save it with "
                "voi_torch.checkpoint.save, and load the checkpoint with this one."
            )
        fresh = StateAbstraction(**state["arguments"])
        super().__setstate__({name: vars(fresh)[name] for name in _REBUILT} | state["module"])
        self.aggregator = fresh.aggregator.to(state["like"]).train(self.training)
        self._restore(saving.load(saving.current(state["saved"]), self._settings, self.counts))

    def _restore(self, learned: saving.Learned) -> None:
        with self._lock:
            self.counts.adopt(learned.counts)
            self._settings.seed, self.warmup_unfinished = learned.seed, learned.warmup_unfinished
            self._install(
                learned.fit,
                learned.partition,
                hold_ids=learned.hold_ids,
                given=learned.fit.version > 0,
                _actor=learned.actor,
                _returns=learned.returns,
                _examples=learned.examples,
            )

    def _saved(self) -> dict[str, Tensor]:
        with self._lock:
            parts = self.counts, self._fit, self._partition, self._actor
            flags = self.hold_ids, self._settings.seed, self.warmup_unfinished
            learned = saving.Learned(*parts, *flags, self._returns, self._examples)
            return saving.save(learned, self._settings)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for name, value in self._saved().items():
            destination[prefix + name] = value

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        others: list[str] = []
        report = (missing_keys, others, error_msgs)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, strict, *report)
        if not (saved := section(state_dict, prefix)):  # An error only if the caller is strict.
            missing_keys.append(prefix + "format")
            return
        # PyTorch loads what it can and reports afterwards, so everything is tried first.
        try:
            current = saving.current(saved)
            learned = saving.load(current, self._settings, self.counts)
            saving.try_encoder(self.encoder, section(saved, "encoder."))
        except (ValueError, TypeError, IndexError, RuntimeError) as error:
            raise saving.MismatchError(str(error)) from error
        unexpected_keys.extend(key for key in others if "." in key[len(prefix) :])
        unexpected_keys.extend(prefix + name for name in saving.unexpected(current))
        self._restore(learned)
