import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings
from support import NO_GPU

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("SEQBATCH_EXAMPLES", 150)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def data():
    folder = os.environ.get("SEQBATCH_DATA")
    if not folder:
        pytest.skip("SEQBATCH_DATA does not name the folder of real data")
    return Path(folder).resolve()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NO_GPU)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(params=["auto", "dense", "packed"])
def route(request):
    return request.param


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
