"""Reading rows by ID with torch's operations, on a device that has no kernels of ours."""

from __future__ import annotations

import torch

from gbpipes.kernels import cpu
from gbpipes.kernels.rules import bad_id


def take_rows(table: torch.Tensor, ids: torch.Tensor, what: str = "Row") -> torch.Tensor:
    """``table[ids]`` on the device of ``ids``, each of which must be in ``range(len(table))``."""
    if table.is_cpu:
        return cpu.take_rows(table, ids.cpu(), what).to(ids.device)
    check_ids(ids, len(table), what)
    return table[ids.to(table.device)].to(ids.device)


def check_ids(ids: torch.Tensor, count: int, what: str) -> None:
    """Raise unless all of ``ids`` are in ``range(count)``. ``what`` names them in the error."""
    wide = ids.long()  # ``count`` may not fit their dtype
    outside = (wide < 0) | (wide >= count)
    if outside.any():
        raise bad_id(what, int(wide[outside][0]), count)
