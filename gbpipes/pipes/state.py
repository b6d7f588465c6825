"""Saving where a pipe has got to, and going on from there.

A batch is a function of data, seed, epoch and position, so a state holds no batch and no generator: only each
source's seed and epoch, the last delivered context's cursor, the fixed sizes, and enough about the stages to
tell another pipeline from this one.
"""

from __future__ import annotations

import copy
import dataclasses
import enum
import hashlib
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from gbpipes.core.errors import BadTypeError, BadValueError, describe, gb_warning
from gbpipes.pipes.chain import (
    all_pipes,
    epochs_of,
    sources_of,
)
from gbpipes.pipes.lightning import is_lightning
from gbpipes.pipes.progress import INSIDE, Progress, bookmark_of

if TYPE_CHECKING:
    from gbpipes.pipes.base import Pipe

FORMAT = "gbpipes.loader"
VERSION = 1

_LONGEST_LIST = 256
_OPAQUE: Any = object()


def save(pipe: Pipe, stay_in_pass: bool = False) -> dict[str, Any]:
    """The state of ``pipe``. After a pass it is the start of the next one, unless ``stay_in_pass``."""
    bookmark, parts = bookmark_of(pipe), all_pipes(pipe)
    progress = bookmark.progress
    if progress is INSIDE:
        raise RuntimeError(
            f"This {type(pipe).__name__} ran as part of a longer pipe. Call state_dict on the one that you iterate."
        )
    if progress is None or (progress.ended and not (stay_in_pass or progress.for_trainer)):
        progress = Progress({})
    if any(
        own is bookmark and other.is_open and other.delivered > progress.delivered
        for own, other in progress.interrupted
    ):
        gb_warning(
            f"Two loops over this {type(pipe).__name__} are under way, and the state is that of the later one. To save "
            "the earlier one's, take the state after its next batch, or look at batches through a second pipe."
        )
    if progress.stages is None:
        progress.stages = _stages(parts)
    saved = [_saved(part, progress.sources.get(i)) for i, part in described(parts).items()]
    state = {"stages": progress.stages, "saved": saved, "rank": _rank(parts), "cursor": progress.consumed}
    return {"format": FORMAT, "version": VERSION, **copy.deepcopy(state)}


def _saved(part: Pipe, at_start: dict[str, Any] | None) -> dict[str, Any]:
    """A part's entry. A source whose later epochs were taken during the pass also says which is still free."""
    now = part._save()
    if at_start is None:
        return now
    return at_start | {"next_epoch": now["epoch"]} if now["epoch"] > at_start["epoch"] + 1 else at_start


def load(pipe: Pipe, state: Mapping[str, Any]) -> None:
    """Make the next pass over ``pipe`` go on from ``state``. A state that is refused changes nothing."""
    parts = all_pipes(pipe)
    _check_format(state)
    _check_same(state["stages"], _stages(parts))
    cursor = state["cursor"]
    is_dealt = any(source.world_size > 1 for source in sources_of(pipe))
    if is_dealt and is_lightning() and not operator.length_hint(pipe):
        # Lightning saves only rank 0's place. All ranks replay the trained steps, which may be collective calls.
        cursor = 0
    if not isinstance(cursor, int | None) and state["rank"] != _rank(parts):
        raise BadValueError(
            f"The state is rank {state['rank']}'s, but this is rank {_rank(parts)}. A pipe that regroups its "
            "batches is at another place on each rank, so save and load a state for each."
        )
    saved = dict(zip(described(parts), copy.deepcopy(state["saved"])))
    sources = {i: entry for i, entry in saved.items() if epochs_of(parts[i]) is not None}
    numbers = [
        n for entry in sources.values() for n in (entry.get("seed"), entry.get("epoch"), entry.get("next_epoch", 0))
    ]
    if not all(type(number) is int for number in numbers):
        raise _damaged("a seed or an epoch is not an integer")
    for i in sorted(saved, key=sources.__contains__):  # sizes first, as they alone can still be refused
        parts[i]._restore(saved[i])
    bookmark_of(pipe).progress = Progress(sources, copy.deepcopy(cursor), begun=False)


def share_of(pipe: Pipe) -> tuple[int, list[dict[str, Any]]]:
    """What tells the items of ``pipe`` from those of another rank's."""
    parts = all_pipes(pipe)
    return _rank(parts), _stages([part for part in parts if epochs_of(part) is not None])


def described(parts: list[Pipe]) -> dict[int, Pipe]:
    """The pipes that have entries in a state, source first, keyed by their index in `all_pipes`."""
    return {i: part for i, part in reversed([*enumerate(parts)]) if part._changes_batches}


def fingerprint(count: int, columns_at: Callable[[torch.Tensor], Iterable[Any]]) -> str:
    """A digest of the integers and strings in up to 64 items, to tell one split from another of the same size."""
    digest = hashlib.blake2b(digest_size=6)
    places = sorted({(count - 1) * i // 63 for i in range(64)})
    for column in columns_at(torch.tensor(places, device="cpu")) if count else ():
        for part in column if isinstance(column, (list, tuple)) else [column]:
            if isinstance(part, torch.Tensor) and not part.is_floating_point():
                digest.update(repr(part.flatten()[:4096].tolist()).encode())
            elif isinstance(part, (int, np.integer, str)):
                digest.update(ascii(str(part)).encode())
    return f"{count} with digest {digest.hexdigest()}"


def as_json(value: Any) -> Any:
    """``value`` as JSON data. A graph or an item set is known by its size."""
    if isinstance(value, (torch.Tensor, np.ndarray, np.generic)):
        return as_json(value.tolist()) if math.prod(value.shape) <= _LONGEST_LIST else f"shape {tuple(value.shape)}"
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, (bool, int, str)):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else repr(value)
    if isinstance(value, (list, tuple)):
        return [item for item in map(as_json, value[:_LONGEST_LIST]) if item is not _OPAQUE]
    if isinstance(value, dict):
        return {str(key): item for key, item in zip(value, map(as_json, value.values())) if item is not _OPAQUE}
    if isinstance(value, torch.utils.data.IterDataPipe):
        return _OPAQUE
    if hasattr(value, "total_num_edges"):
        return f"{value.total_num_nodes} nodes and {value.total_num_edges} edges"
    if getattr(value, "_seekable", False):
        return f"{len(value)} items"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return as_json({field.name: getattr(value, field.name) for field in dataclasses.fields(value)})
    return _OPAQUE


def _stages(parts: list[Pipe]) -> list[dict[str, Any]]:
    return [part._describe() for part in described(parts).values()]


def _rank(parts: list[Pipe]) -> int:
    return max((vars(part).get("rank", 0) for part in parts if epochs_of(part) is not None), default=0)


def _check_format(state: Any) -> None:
    if not isinstance(state, Mapping):
        raise BadTypeError(f"The state must be a dict from state_dict(), but is {describe(state)}.")
    if state.get("format") != FORMAT:
        raise BadValueError(
            f"This is not a loader's state: its keys are {list(state)[:8]}. Pass state_dict()'s result."
        )
    if state.get("version") != VERSION:
        raise BadValueError(
            f"The state has format version {state.get('version')!r}, but this gbpipes reads version {VERSION}. "
            "Upgrade gbpipes."
        )
    if missing := {"stages", "saved", "rank", "cursor"} - state.keys():
        raise _damaged(f"{min(missing)!r} is missing")
    lists = state["stages"], state["saved"]
    if not all(isinstance(part, list) and all(isinstance(entry, Mapping) for entry in part) for part in lists):
        raise _damaged("its stages are not a list of dicts")
    if len(lists[0]) != len(lists[1]):
        raise _damaged("a stage's entry is missing")
    cursor = state["cursor"]
    if not (cursor is None or isinstance(cursor, (list, tuple, dict)) or (type(cursor) is int and cursor >= 0)):
        raise _damaged(f"its cursor is {describe(cursor)}")


def _check_same(theirs: list[Mapping[str, Any]], ours: list[dict[str, Any]]) -> None:
    """Options that only one side has are passed over, so that a later release can add some."""
    remedy = "Build the pipe as it was, or start afresh without the state."
    names = [" -> ".join(str(stage.get("stage")) for stage in side) for side in (theirs, ours)]
    if names[0] != names[1]:
        raise BadValueError(f"The state belongs to the pipeline {names[0]}, but this one is {names[1]}. {remedy}")
    for old, new in zip(theirs, ours):
        for name in sorted(old.keys() & new.keys()):
            if old[name] != new[name]:
                raise BadValueError(
                    f"The state belongs to another pipeline: its {new['stage']} had {name} = {old[name]!r}, "
                    f"but this one has {new[name]!r}. {remedy}"
                )


def _damaged(what: str) -> BadValueError:
    return BadValueError(f"The state is damaged: {what}. Pass state_dict()'s result unchanged.")
