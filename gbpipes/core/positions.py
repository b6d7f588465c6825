"""Calls written for a version of GraphBolt whose parameters were in another order."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from gbpipes.core.errors import BadTypeError

_F = TypeVar("_F", bound=Callable[..., Any])


def flag_in_place_of(parameter: str, *names: str) -> Callable[[_F], _F]:
    """Let a bool in the position of ``parameter``, and the arguments after it, stand for the keywords ``names``.

    A call with more such arguments than ``names``, or with the first of them as a keyword, is in the usual order.
    """

    def decorate(function: _F) -> _F:
        start = list(inspect.signature(function).parameters).index(parameter)

        @functools.wraps(function)
        def reordered(*args: Any, **kwargs: Any) -> Any:
            if not 0 < len(args) - start <= len(names) or type(args[start]) is not bool or names[0] in kwargs:
                return function(*args, **kwargs)
            moved = dict(zip(names, args[start:]))
            if moved.keys() & kwargs:
                raise BadTypeError(f"{min(moved.keys() & kwargs)} was given twice, by position and by name.")
            return function(*args[:start], **moved, **kwargs)

        return cast(_F, reordered)

    return decorate
