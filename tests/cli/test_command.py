import re
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import pytest
from gymnasium import spaces

from voi_torch import checkpoint
from voi_torch.cli import main
from voi_torch.cli.settings import read_settings
from voi_torch.wrappers import AggregateObservation

CONFIGS = sorted((Path(__file__).parents[2] / "configs").glob("*.toml"))


class Sentences(gym.Env):
    observation_space = spaces.Sequence(spaces.Discrete(2))
    action_space = spaces.Discrete(2)


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spec = gym.envs.registration.EnvSpec("Sentences-v0", Sentences, disable_env_checker=True)
    monkeypatch.setitem(gym.registry, spec.id, spec)


def figure(output, label):
    return float(re.search(rf"{label} +(-?[\d.]+)", output)[1])


def test_taxi_is_solved_and_saved(capsys):
    assert main(["Taxi-v4", "--steps", "20000", "--logdir", "out"]) == 0
    output = capsys.readouterr().out
    loaded = AggregateObservation(gym.make("Taxi-v4")).abstraction
    checkpoint.load(loaded, "out/abstraction.pt")

    assert figure(output, "groups") == loaded.n_groups == 64
    assert figure(output, "steps") == loaded.steps == 20_000
    assert min(figure(output, " reduced model"), figure(output, "unreduced model")) >= 7
    assert figure(output, "random policy") < -150
    assert "verdict: good" in output
    assert list(Path("out").glob("events.out.tfevents.*"))


def test_a_second_run_repeats_the_first_and_does_not_overwrite_it(capsys):
    outputs = []
    for _ in range(2):
        main(["FrozenLake-v1", "--steps", "500", "--episodes", "5", "--logdir", "out"])
        outputs.append(capsys.readouterr().out.split("logs")[0])

    assert outputs[0] == outputs[1]
    assert len(list(Path("out").rglob("abstraction.pt"))) == 2


@pytest.mark.parametrize(
    "arguments",
    [
        ["CliffWalking-v1"],
        ["Blackjack-v1"],
        ["CartPole-v1", "--encoder", "kmeans"],
        *(["--config", str(path)] for path in CONFIGS),
    ],
    ids=lambda arguments: Path(arguments[-1]).stem,
)
def test_other_environments_and_the_shipped_files_run(arguments, capsys):
    assert main([*arguments, "--steps", "300", "--episodes", "2"]) == 0
    assert figure(capsys.readouterr().out, "steps") == 300


def test_flags_override_the_file_even_with_a_default_value():
    text = "env_id = 'A'\nsteps = 5e3\nmax-groups = 8\nseed = 4\n[env_kwargs]\na = 1\nb = 2\n"
    Path("run.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")

    flags = ["B", "--config", "run.toml", "--seed", "0", "--env-kwargs", "b=False", "c=4x4"]
    settings = read_settings(flags)

    assert (settings.env_id, settings.steps, settings.max_groups) == ("B", 5000, 8)
    assert settings.seed == 0
    assert settings.env_kwargs == {"a": 1, "b": False, "c": "4x4"}


@pytest.mark.parametrize(
    ("arguments", "text", "message"),
    [
        ([], None, "Name an environment"),
        (["Taxy-v4"], None, "Did you mean: `Taxi`"),
        (["Taxi-v3"], None, "Taxi-v4"),
        (["no_such_module:Taxi-v4"], None, "No module named 'no_such_module'"),
        (["Taxi-v4", "--env-kwargs", "wet=true"], None, "wet"),
        (["Taxi-v4", "--steps", "0"], None, "steps must be at least 1"),
        (["FrozenLake-v1", "--discount", "1.5"], None, "discount"),
        (["Pendulum-v1"], None, "--action-bins 5"),
        (["Sentences-v0"], None, "Cannot count transitions over Sequence"),
        (["--config", "absent.toml"], None, "Cannot read absent.toml"),
        (["Blackjack-v1"], "env_kwargs = {sab = 'false'}", "sab is the text 'false'"),
        ([], "step = 5", "unknown key, 'step'. Did you mean steps?"),
        ([], "steps = '5'", "steps must be a whole number, not '5'"),
        ([], "steps = true", "steps must be a whole number"),
        ([], "steps = 1,000", "not valid TOML"),
        ([], "objective = 'best'", "must be one of control"),
        ([], 'logdir = "runs\\taxi"', "single quotes"),
        (["FrozenLake-v1"], "logdir = 'run.toml'", "run.toml"),
    ],
)
def test_mistakes_get_one_line_that_names_them(arguments, text, message, capsys):
    if text is not None:
        Path("run.toml").write_text(text)
        arguments = [*arguments, "--config", "run.toml"]

    assert main(arguments) == 2

    error = capsys.readouterr().err
    assert message in error
    assert error.count("\n") == 1


def test_the_module_runs_as_a_program():
    command = [sys.executable, "-m", "voi_torch.cli", "FrozenLake-v0"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)

    assert result.returncode == 2
    assert result.stderr.startswith("voi-torch: error: Cannot make FrozenLake-v0")


@pytest.mark.parametrize("second", [["--env-kwargs", "b=2"], ["--env_kwargs=b=2"]])
def test_every_list_of_pairs_counts(second):
    settings = read_settings(["Taxi-v4", "--env-kwargs", "a=8x8", "c=1", "--seed", "3", *second])

    assert (settings.env_kwargs, settings.seed) == ({"a": "8x8", "b": 2, "c": 1}, 3)


def test_an_empty_logdir_is_refused_and_a_pipe_gets_no_progress_bar(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["FrozenLake-v1", "--logdir", ""])
    capsys.readouterr()
    main(["FrozenLake-v1", "--steps", "2000"])

    assert capsys.readouterr().err == ""
    assert not list(Path().iterdir())


def test_help_loads_no_large_library():
    command = [sys.executable, "-X", "importtime", "-m", "voi_torch.cli", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.rsplit("|", 1)[-1].strip() for line in done.stderr.splitlines()}

    assert "--max-groups" in done.stdout
    assert "tyro" in loaded and not loaded & {"torch", "gymnasium", "numpy"}
