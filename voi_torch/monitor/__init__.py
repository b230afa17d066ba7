"""TensorBoard logs of an abstraction's refits."""

from voi_torch.monitor.tensorboard import TensorBoardMonitor

__all__ = ["TensorBoardMonitor"]
