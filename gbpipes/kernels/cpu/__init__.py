"""CPU kernels: serial Numba loops that release the GIL, each beside a launcher that checks and allocates."""

from gbpipes.kernels.cpu.gather import check_ids, take_rows
from gbpipes.kernels.cpu.random import random_integers

__all__ = ["check_ids", "random_integers", "take_rows"]
