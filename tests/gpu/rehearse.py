"""Runs ``benchmarks/gpu.py`` on the simulated GPU, whose times mean nothing. It takes the same options.

TRITON_INTERPRET=1 python -m tests.gpu.rehearse --tiny
"""

import importlib
from pathlib import Path

import pytest

from tests.gpu.conftest import interpreted


def main():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).resolve().parents[2] / "benchmarks")
        benchmark = importlib.import_module("gpu")
        with interpreted(patch, set()) as gpu:
            gpu.get_device_name = lambda: "A simulated GPU"
            gpu.max_memory_reserved = gpu.reset_peak_memory_stats = gpu.empty_cache = lambda: 0
            patch.setattr(benchmark, "cuda", gpu)
            patch.setattr(benchmark, "FUSED_ADAM", False)  # it finds the tensors' device in C++, past the disguise
            benchmark.main()


if __name__ == "__main__":
    main()
