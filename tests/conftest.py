import gc
import os
import tempfile

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=15,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# BoTorch would spend a minute compiling a faster hypervolume. Without a compiler it uses Python.
_EXTENSIONS = tempfile.TemporaryDirectory()
os.environ["TORCH_EXTENSIONS_DIR"], os.environ["CXX"] = _EXTENSIONS.name, "false"
os.environ["MPLBACKEND"] = "Agg"
os.environ["OMP_NUM_THREADS"] = "1"  # the tests run one process per core
torch.set_num_threads(1)
gc.set_threshold(50_000)


def pytest_collection_finish():
    gc.freeze()  # the collector would walk all of torch and Ax again and again


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
