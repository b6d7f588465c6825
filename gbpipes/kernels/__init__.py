"""Compiled loops. `cpu` and `cuda` offer the same functions, on tensors of their device.

A *column* is a destination node, whose in-edges are one range of the graph's ``indices``. A *position* is an index of
``indices``. A *launcher* is the Python function that checks a kernel's arguments and allocates its outputs.
"""

from __future__ import annotations

import functools
import importlib
from typing import Any

import torch

from gbpipes.kernels import cpu


def backend(tensor: torch.Tensor) -> Any:
    """The kernels for the device that holds ``tensor``."""
    if tensor.is_cpu:
        return cpu
    if tensor.is_cuda:
        return gpu_kernels()
    raise NotImplementedError(
        f"gbpipes has kernels for CPUs and CUDA GPUs, not for {tensor.device}. Put copy_to last in the pipe."
    )


@functools.cache
def gpu_kernels() -> Any:
    """`gbpipes.kernels.cuda`, which is imported on first use."""
    try:
        version = importlib.import_module("triton").__version__
    except ImportError as error:
        raise ImportError(
            f"Sampling and fetching on a GPU need Triton, which comes with torch's CUDA builds for Linux but cannot "
            f"be imported ({error}). Install it, or keep the graph and features on the CPU and put copy_to last."
        ) from error
    if tuple(map(int, version.split(".")[:2])) < (3, 6):  # the kernels rely on how it types and specialises numbers
        raise ImportError(
            f"Sampling and fetching on a GPU need Triton 3.6 or later, but this is {version}. Upgrade torch, which "
            "brings its own, or keep the graph and features on the CPU and put copy_to last."
        )
    return importlib.import_module("gbpipes.kernels.cuda")
