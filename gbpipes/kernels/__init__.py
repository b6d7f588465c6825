"""Compiled loops. `cpu` and `cuda` offer the same functions, on tensors of their device."""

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
        importlib.import_module("triton")
    except ImportError as error:
        raise ImportError(
            f"Sampling and fetching on a GPU need Triton, which comes with torch's CUDA builds for Linux but cannot "
            f"be imported ({error}). Install it, or keep the graph and features on the CPU and put copy_to last."
        ) from error
    return importlib.import_module("gbpipes.kernels.cuda")
