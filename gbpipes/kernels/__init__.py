"""Compiled loops. `cpu` and `cuda` offer the same functions, on tensors of their device."""

from __future__ import annotations

import importlib
from typing import Any

import torch

from gbpipes.kernels import cpu


def backend(tensor: torch.Tensor) -> Any:
    """The kernels for the device that holds ``tensor``."""
    if tensor.is_cpu:
        return cpu
    if tensor.is_cuda:
        return importlib.import_module("gbpipes.kernels.cuda")
    raise NotImplementedError(
        f"gbpipes has kernels for CPUs and CUDA GPUs, not for {tensor.device}. Put copy_to last in the pipe."
    )
