"""The results of GraphBolt's ``async_op=True``."""

from __future__ import annotations

from typing import Any

from gbpipes.core.errors import check_flag


class Finished:
    """The handle that ``async_op=True`` returns. The loader's threads do the overlapping, so it is ready."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def wait(self) -> Any:
        """The result."""
        return self._value


def as_requested(result: Any, async_op: bool) -> Any:
    """``result``, or with ``async_op`` a handle for it."""
    return Finished(result) if check_flag("async_op", async_op) else result
