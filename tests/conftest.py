import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)


@pytest.fixture(params=["cpu", "stand-in", *(["cuda"] if torch.cuda.is_available() else [])])
def device(request):
    if request.param != "stand-in":
        yield torch.device(request.param)
        return
    stand_in = pytest.importorskip("tests.stand_in", exc_type=ImportError)  # Not in old PyTorch.
    with stand_in.Strict():
        yield stand_in.DEVICE
