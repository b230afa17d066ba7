"""Reading the wrappers that were pickled attribute by attribute, in formats 2 and 3."""

from typing import Any

#: What Gymnasium and Stable-Baselines3 let a user set on a wrapper.
INTERFACE = (
    "observation_space",
    "action_space",
    "single_observation_space",
    "single_action_space",
    "metadata",
)
#: The attributes that a wrapper, or its base class in Gymnasium or Stable-Baselines3, then made.
_OWN = frozenset(
    """
    env venv _abstraction _actions _shares _warmup_steps _progress _soft _online _frozen _warnings
    _monitor _keeps _encode _encode_batch _shows _checked_in_process _plain_states _plain_actions
    _record _emit_one _mask_method _mask _state _masks _states _tracker _everyone _departure
    _action_space _observation_space _single_action_space _single_observation_space _metadata
    _cached_spec _saved_kwargs num_envs observation_space action_space reset_infos _seeds _options
    render_mode metadata
    """.split()  # noqa: SIM905
)


def from_attributes(old: dict[str, Any]) -> dict[str, Any]:
    """Return what ``WrapperCore.__getstate__`` gives today."""
    actions, tracker = vars(old["_actions"]), vars(old["_tracker"]) if "_tracker" in old else {}
    bins = int(actions["_last"].max()) + 1 if "_last" in actions else None
    options = {
        "abstraction": old["_abstraction"],
        "action_bins": 1 if type(old["_actions"]).__name__ == "IgnoredActions" else bins,
        "action_masks": actions.get("heeds_masks", True),
        "warmup_steps": old["_warmup_steps"],
        "progress": old["_progress"],
        "soft": old["_soft"],
        "keep_observation": old.get("_keeps", False),
        "online": old["_online"],
        "frozen": old["_frozen"],
    }
    state = {
        "monitor": old.get("_monitor"),
        "shares": old["_shares"],
        "warnings": old["_warnings"],
        "action_space": actions["space"],
        "interface": {name: old.get(name, old.get(f"_{name}")) for name in INTERFACE},
        "spec_options": old.get("_saved_kwargs"),
        "state": old.get("_state"),
        "mask": old.get("_mask"),
        "states": old.get("_states"),
        "masks": old.get("_masks"),
        "departure": old.get("_departure"),
        "episodes": {name.lstrip("_"): value for name, value in tracker.items()},
    }
    return {
        "env": old["env"] if "env" in old else old["venv"],
        "options": options,
        "state": state,
        "attributes": {name: value for name, value in old.items() if name not in _OWN},
    }
