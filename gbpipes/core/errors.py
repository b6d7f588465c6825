"""Errors for bad input.

Each is the natural built-in type and also the type that GraphBolt raises for the same mistake, so
``except`` clauses written for either catch it.
"""

from __future__ import annotations

import importlib
import importlib.metadata
import numbers
import operator
import os
import sys
import warnings
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

import numpy as np
import torch


class BadValueError(ValueError, AssertionError):
    """An argument has a wrong value."""


class BadTypeError(TypeError, AssertionError):
    """An argument has a wrong type or dtype."""


class BadGraphError(ValueError, RuntimeError):
    """A graph's arrays contradict each other."""


class BadIdError(IndexError, ValueError, RuntimeError):
    """An ID is outside its range."""


class UnknownNameError(KeyError, ValueError, AssertionError, RuntimeError):
    """There is no type, attribute or feature of that name."""

    __str__ = Exception.__str__  # KeyError would print the message in quotes


class SizeOverflowError(ValueError, RuntimeError):
    """A batch or graph is larger than its fixed size."""


class TooLargeError(MemoryError, ValueError):
    """The arguments ask for more memory than the process may use."""


class GBWarning(UserWarning):
    """The category of gbpipes' warnings."""


def gb_warning(message: str, category: type[Warning] = GBWarning, stacklevel: int = 2) -> None:
    """Issue a warning that points at the nearest caller outside gbpipes, or ``stacklevel - 2`` callers beyond."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("gbpipes."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level + stacklevel - 2)


def check_int(name: str, value: Any, minimum: int | None = None) -> int:
    """Return ``value`` as a Python int, refusing floats, bools and anything below ``minimum``."""
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise BadTypeError(f"{name} must be an integer, but is {describe(value)}.")
    if minimum is not None and not minimum <= number < 2**63:
        bound = f"at least {minimum}" if number < minimum else "below 2**63"
        raise BadValueError(f"{name} must be {bound}, but is {number}.")
    return number


def check_flag(name: str, value: Any) -> bool:
    """Return ``value`` as a bool. Anything but a truth value is most likely a misplaced argument."""
    if value is None or getattr(value, "ndim", 0) > 0 or value not in (True, False):
        raise BadTypeError(f"{name} must be True or False, but is {describe(value)}.")
    return bool(value)


def check_choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    """Return ``value`` if it is one of ``choices``."""
    if not isinstance(value, str) or value not in choices:
        raise BadValueError(f"{name} must be one of {', '.join(map(repr, choices))}, but is {describe(value)}.")
    return value


def check_probability(name: str, value: Any) -> float:
    """Return ``value`` as a float from 0 to 1."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise BadValueError(f"{name} must be a number from 0 to 1, but is {describe(value)}.")
    return float(value)


def check_device(value: Any) -> torch.device:
    """Return the argument ``device`` as a torch device."""
    try:
        device = torch.device(value)
    except (RuntimeError, TypeError, ValueError):
        device = None
    if device is None or (isinstance(value, int) and device.index != value):  # torch may wrap a large number round
        raise BadValueError(f"device must be a torch device, such as 'cpu' or 'cuda', but is {describe(value)}.")
    return device


def as_path(name: str, value: Any) -> Path:
    """Return the argument ``name`` as a path, with ``~`` expanded."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text:
        raise BadTypeError(f"{name} must be a path, but is {describe(value)}.")
    return Path(os.path.expanduser(text))


def check_fits_memory(num_bytes: int, what: str, remedy: str) -> None:
    """Refuse an allocation beyond the memory of the machine, or the limit of a container or batch job.

    The system might grant it, and then kill us for it.
    """
    if num_bytes < 2**28:
        return
    import proclimits

    budget = proclimits.get_memory_budget()
    total = proclimits.get_machine_memory_bytes() if budget is None else budget.limit
    if total is not None and num_bytes > total:
        holder = "this machine has" if budget is None else "this container or job is limited to"
        raise TooLargeError(
            f"{what} would take {num_bytes / 2**30:,.1f} GiB, but {holder} {total / 2**30:,.1f} GiB of memory. {remedy}"
        )


def describe(value: Any) -> str:
    """A short account of a value, for an error message."""
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"a {type(value).__name__} of shape {tuple(value.shape)} and dtype {value.dtype}"
    if value is None or isinstance(value, (str, int, float)):
        return repr(value)
    return f"a {type(value).__name__}"


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the extra that installs it."""
    try:
        return importlib.import_module(module)
    except Exception as error:
        if extra == "dgl":  # whose binaries fail to load with FileNotFoundError, OSError and more
            remedy = dgl_remedy()
        elif extra == "pyg" and isinstance(error, AttributeError) and "torch.jit" in str(error):
            remedy = (
                f"This PyG needs torch.jit.script, which torch {torch.__version__} lacks. "
                'Run: pip install "torch<2.16", or upgrade torch-geometric if it has a release after 2.8.1.'
            )
        elif isinstance(error, ImportError):
            remedy = f"Install gbpipes with its '{extra}' extra: pip install '.[{extra}]' in a checkout."
        else:
            raise
        raise ImportError(f"This needs {module}, which cannot be imported ({error}). {remedy}") from error


def dgl_remedy() -> str:
    """How to get a DGL that loads, or why there is none."""
    why = f"Each DGL after 1.1.3 has binaries for a few versions of torch only, and this is torch {torch.__version__}."
    if sys.version_info < (3, 12) and sys.platform != "win32":
        return f"Run pip install dgl==1.1.3 packaging, or in a checkout of gbpipes pip install '.[dgl]'. {why}"
    return (
        f"No DGL that pip offers fits Python {sys.version_info[0]}.{sys.version_info[1]} on {sys.platform}: 1.1.3 "
        f"needs Python 3.11 or earlier, on Linux or macOS. {why} Use such a Python, or PyG's layers with to_pyg()."
    )


def import_pyarrow() -> ModuleType:
    """Import PyArrow, whose releases do not declare which NumPy they need."""
    try:
        return importlib.import_module("pyarrow")
    except ImportError as error:
        if "numpy" not in str(error).lower():
            raise
        fitting = "pyarrow<26" if np.__version__.startswith("1.") else "pyarrow>=16"
        raise ImportError(
            f"PyArrow {importlib.metadata.version('pyarrow')} does not work with NumPy {np.__version__} ({error}). "
            f'Run: pip install "{fitting}"'
        ) from error


def check_torch_reads_numpy() -> None:
    """Refuse a torch that was built for another NumPy, which pip installs without a word."""
    try:
        torch.from_numpy(np.empty(0))
    except RuntimeError as error:
        raise ImportError(
            f"torch {torch.__version__} does not work with NumPy {np.__version__} ({error}). "
            'Run: pip install "numpy<2" "pyarrow<26", or else: pip install --upgrade torch'
        ) from error


check_torch_reads_numpy()  # every kernel gets its tensors as NumPy arrays
