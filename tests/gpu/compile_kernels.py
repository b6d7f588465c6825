"""Compiles for an H100 the launches that a file lists, with no GPU, and prints the kernels' names as JSON.

Without ``--all`` it takes only as many as give each kernel every value of each flag, and each optional argument
both present and absent.
"""

import argparse
import importlib
import json
import types
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

DRIVER = types.SimpleNamespace(
    get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: GPUTarget("cuda", 90, 32)
)
"""All that Triton asks of a driver to compile."""


def features(module, name, kinds, constants):
    flags = {(key, value if isinstance(value, bool) else value is None) for key, value in constants.items()}
    return {(module, name, feature) for feature in flags | {(i, kind is None) for i, kind in enumerate(kinds)}}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("launches", type=Path)
    parser.add_argument("--all", action="store_true")
    args = parser.parse_args()
    triton.runtime.driver.set_active(DRIVER)
    covered, compiled = set(), []
    for launch in map(json.loads, args.launches.read_text().splitlines()):
        module, name, kinds, constants = launch
        if args.all or not features(*launch) <= covered:
            covered |= features(*launch)
            values = [getattr(torch, kind.removeprefix("torch.")) if isinstance(kind, str) else kind for kind in kinds]
            kernel = getattr(importlib.import_module(module), name).warmup(*values, grid=(1,), **constants)
            assert kernel.asm["cubin"] and ".target sm_90" in kernel.asm["ptx"]
            compiled.append(name)
    print(json.dumps(compiled))


if __name__ == "__main__":
    main()
