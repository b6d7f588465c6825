"""Training through padded batches reaches the accuracy that the real datasets are known for."""

import runpy
from pathlib import Path

import pytest

SCRIPT = runpy.run_path(str(Path(__file__).resolve().parents[2] / "benchmarks" / "accuracy.py"))
TARGETS = {
    "cora nodes": 0.79,
    "acm nodes": 0.84,
    "cora links, negatives before the sampler": 0.88,
    "cora links, negatives after the sampler": 0.88,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TARGETS)
def test_the_target_is_reached(name, data_dir):
    assert SCRIPT["measure"](name, data_dir)["mean"] >= TARGETS[name]


def test_a_short_run_on_cora_learns(data_dir):
    case = SCRIPT["CASES"]["cora nodes"]._replace(epochs=12)
    SCRIPT["torch"].manual_seed(0)
    accuracy, stats = SCRIPT["classify_nodes"](SCRIPT["read"](data_dir, "cora"), case, 0)
    assert accuracy > 0.7 and stats.batches == 36
