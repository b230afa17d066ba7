import pytest
import torch
from hypothesis import settings

from tests import stand_in

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)


@pytest.fixture(params=["cpu", "stand-in", *(["cuda"] if torch.cuda.is_available() else [])])
def device(request):
    if request.param != "stand-in":
        yield torch.device(request.param)
        return
    with stand_in.Strict():
        yield stand_in.DEVICE
