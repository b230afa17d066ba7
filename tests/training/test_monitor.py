import copy
import io
import pickle

import gymnasium as gym
import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

from tests.marks import expects_untrusted_groups
from tests.wrappers.helpers import Line, play, small_block_mdp
from voi_torch.abstraction import StateAbstraction
from voi_torch.monitor import TensorBoardMonitor, images
from voi_torch.wrappers import AggregateObservation


def read(folder):
    return EventAccumulator(str(folder)).Reload()


def steps_logged(folder):
    # Files opened in one second are read in the order of their names, where ".10" precedes ".9".
    events = read(folder).Scalars("aggregation/n_groups")
    return [event.step for event in sorted(events, key=lambda event: event.wall_time)]


def test_logdir_alone_logs_every_refit_against_environment_steps(tmp_path):
    env = AggregateObservation(small_block_mdp(), warmup_steps=0, logdir=tmp_path)
    refits = []
    env.abstraction.register_refit_hook(lambda r: refits.append((r.steps, r.metrics["n_groups"])))
    play(env, 1000)

    events = read(tmp_path)  # Before the wrapper is closed.
    env.close()

    assert len(refits) > 1
    assert [(e.step, e.value) for e in events.Scalars("aggregation/n_groups")] == refits
    names = {
        "distortion",
        "information",
        "beta",
        "refit_seconds",
        "churn",
        "coverage",
        "value_loss",
    }
    assert {f"aggregation/{name}" for name in names} <= set(events.Tags()["scalars"])
    sizes = events.Histograms("groups/sizes")[-1].histogram_value
    assert (sizes.num, sizes.sum) == (refits[-1][1], 60)
    for name in ("phi", "psi", "curve"):
        picture = Image.open(io.BytesIO(events.Images(f"groups/{name}")[-1].encoded_image_string))
        assert np.ptp(np.array(picture)[45:345, 80:380]) > 100  # Something is inside the frame.


@expects_untrusted_groups
def test_the_callers_writer_is_used_but_neither_closed_nor_copied(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        env = AggregateObservation(gym.make("FrozenLake-v1"), warmup_steps=20, writer=writer)
        assert gym.wrappers.RecordEpisodeStatistics(env).spec is not None
        copy.deepcopy(env).warm_up(30)
        env.reset(seed=0)
        env.close()
        writer.add_scalar("mine", 1.0)

    assert steps_logged(tmp_path) == [20]
    assert len(list(tmp_path.iterdir())) == 1  # A closed writer would have opened another file.


@expects_untrusted_groups
def test_an_unpickled_wrapper_goes_on_logging(tmp_path):
    env = AggregateObservation(Line(), logdir=tmp_path)
    env.warm_up(10)
    saved = pickle.dumps(env)
    env.close()
    resumed = pickle.loads(saved)
    resumed.warm_up(10)
    resumed.close()

    assert steps_logged(tmp_path) == [10, 20]


def test_a_monitor_works_without_a_wrapper_and_from_one_step(tmp_path):
    abstraction = StateAbstraction(3, 1)
    monitor = TensorBoardMonitor(abstraction, tmp_path)
    abstraction.record(0, 0, 0.0, 0)
    abstraction.refit()
    monitor.close()
    abstraction.refit()

    assert steps_logged(tmp_path) == [1]


def test_a_bad_destination_is_refused_at_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(FileExistsError):
        AggregateObservation(Line(), logdir=tmp_path / "file")
    with pytest.raises(TypeError, match="logdir="):
        AggregateObservation(Line(), writer="runs")
    with pytest.raises(ValueError, match="either"):
        AggregateObservation(Line(), logdir=tmp_path, writer=object())


def test_a_heat_map_puts_rows_down_and_columns_across():
    picture = images.heat_map(np.array([[0.0, 1.0], [0.0, 0.0]]), "from", "to", np.arange(2))

    white = (picture[np.ix_([100, 260], [130, 300])] == 255).all(axis=-1)
    assert white.tolist() == [[True, False], [True, True]]


def test_the_diagnosis_is_logged(tmp_path):
    env = AggregateObservation(gym.make("FrozenLake-v1", is_slippery=False), logdir=tmp_path)
    env.reset()
    env.close()
    events = EventAccumulator(str(tmp_path), {"tensors": 0}).Reload()

    assert events.Scalars("diagnosis/plan_return")[-1].value == 1
    verdict = events.Tensors("diagnosis/verdict/text_summary")[-1]
    assert verdict.tensor_proto.string_val[0].startswith(b"good")


def test_a_failed_write_warns_once_and_training_goes_on():
    class FullDisk:
        def add_scalar(self, *arguments):
            raise OSError("No space left on device")

    env = AggregateObservation(gym.make("FrozenLake-v1"), warmup_steps=0, writer=FullDisk())
    with pytest.warns(UserWarning, match="No space left") as caught:
        play(env, 1000)

    assert (len(caught), env.abstraction.steps, env.abstraction.version) == (1, 1000, 3)
