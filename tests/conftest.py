import os
from pathlib import Path

import pytest
import torch

os.environ.setdefault("DGLBACKEND", "pytorch")
torch.set_num_threads(1)  # tests are small, and run side by side

DATA = Path(os.environ.get("GBPIPES_DATA", Path(__file__).resolve().parents[2] / "shared" / "data"))


@pytest.fixture(scope="session")
def data_dir():
    """The folder of real datasets."""
    if not DATA.is_dir():
        pytest.skip(f"no real datasets in {DATA}; set GBPIPES_DATA")
    return DATA


@pytest.fixture(autouse=True)
def seeded():
    """No test depends on which others ran before it."""
    torch.manual_seed(0)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
