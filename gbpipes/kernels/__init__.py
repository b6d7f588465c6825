"""Compiled loops. `cpu` and `cuda` offer the same functions, on tensors of their device.

A *column* is a destination node, whose in-edges are one range of the graph's ``indices``. A *position* is an index of
``indices``. A *launcher* is the Python function that checks a kernel's arguments and allocates its outputs.
"""

from __future__ import annotations

import functools
import importlib
from typing import Any

import torch

from gbpipes.core.errors import gb_warning
from gbpipes.kernels import cpu, portable


def backend(tensor: torch.Tensor) -> Any:
    """The kernels for the device that holds ``tensor``."""
    if tensor.is_cpu:
        return cpu
    if tensor.is_cuda:
        return gpu_kernels()
    raise NotImplementedError(
        f"gbpipes has kernels for CPUs and CUDA GPUs, not for {tensor.device}. Put copy_to last in the pipe."
    )


def gather_backend(tensor: torch.Tensor) -> Any:
    """``take_rows`` and ``check_ids`` for the device that holds ``tensor``: its kernels, or else torch's operations."""
    return backend(tensor) if has_kernels(tensor) else portable


def has_kernels(tensor: torch.Tensor) -> bool:
    """Whether the device that holds ``tensor`` has kernels, for a caller that can do without."""
    return tensor.is_cpu or (tensor.is_cuda and has_gpu_kernels())


def has_gpu_kernels() -> bool:
    """Whether Triton is usable. If it is not, the first call warns."""
    return _look_for_triton()


# This is all that torch.compiler.assume_constant_result does, which would import the compiler.
has_gpu_kernels._dynamo_marked_constant = True  # type: ignore[attr-defined]


@functools.cache
def _look_for_triton() -> bool:
    try:
        gpu_kernels()
    except ImportError as error:
        gb_warning(f"{error} Reading features and passing messages on a GPU go on with torch's slower operations.")
        return False
    return True


@functools.cache
def gpu_kernels() -> Any:
    """`gbpipes.kernels.cuda`, which is imported on first use."""
    otherwise = "or keep the graph on the CPU and put copy_to after the sampler"
    try:
        triton = importlib.import_module("triton")
    except ImportError as error:
        raise ImportError(
            f"Sampling on a GPU needs Triton, which comes with torch's CUDA builds for Linux but cannot be imported "
            f"({error}). Install it, {otherwise}."
        ) from error
    if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6):  # for how it types and specialises numbers
        raise ImportError(
            f"Sampling on a GPU needs Triton 3.6 or later, but this is {triton.__version__}. Upgrade torch, which "
            f"brings its own, {otherwise}."
        )
    try:
        if torch.cuda.is_available():
            triton.runtime.driver.active.get_current_target()  # the first use of the driver builds a C extension
    except Exception as error:  # the compiler's, of any type
        raise ImportError(
            f"Sampling on a GPU needs Triton, which cannot start ({type(error).__name__}: {error}). Install a C "
            f"compiler and Python's headers, {otherwise}."
        ) from error
    return importlib.import_module("gbpipes.kernels.cuda")
