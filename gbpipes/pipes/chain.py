"""Functions that walk a chain of pipes: its steps, its sources, and where it may run."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

from gbpipes.batch.itemset import HeteroItemSet, sets_by_type
from gbpipes.core.keys import BatchContext
from gbpipes.core.types import TypeName
from gbpipes.engine.run import run
from gbpipes.engine.step import Placement, RunOptions, Step
from gbpipes.steps.plan import plan

if TYPE_CHECKING:
    from gbpipes.pipes.base import Pipe
    from gbpipes.pipes.torch_loader import Epochs


def steps_of(pipe: Pipe, options: RunOptions) -> list[Step]:
    """The steps that the stages of ``pipe`` ask for, from its source on. A padder calibrates now if it must."""
    return pipe._steps(options)


def open_stream(pipe: Pipe, options: RunOptions) -> Generator[tuple[BatchContext, Any], None, None]:
    """Start a pass. The epoch is taken now, and nothing is read until the first batch is asked for."""
    return run(plan(steps_of(pipe, options), options), options)


def upstream_pipes(pipe: Pipe) -> Iterator[Pipe]:
    """``pipe`` and all that lead to it, nearest first. Where pipes are joined, it follows the first."""
    yield pipe
    for parent in pipe._parents()[:1]:
        yield from upstream_pipes(parent)


def all_pipes(pipe: Pipe) -> list[Pipe]:
    """`upstream_pipes`, with every branch of a pipe that joins several."""
    return list({id(p): p for p in [pipe, *(p for parent in pipe._parents() for p in all_pipes(parent))]}.values())


def epochs_of(pipe: Pipe) -> Epochs | None:
    """A source's count of epochs, or ``None`` for any other pipe."""
    return vars(pipe).get("_epochs")


def sources_of(pipe: Pipe) -> dict[Any, Epochs]:
    """The sources among `all_pipes`, each with its count of epochs."""
    return {part: epochs for part in all_pipes(pipe) if (epochs := epochs_of(part)) is not None}


def items_of(pipe: Pipe) -> Any:
    """The item set or graph set of an `ItemSampler`, or ``None`` for any other pipe."""
    return vars(pipe).get("_item_set")


def runs_user_code(pipe: Pipe) -> bool:
    """Whether this one stage calls code that is not the library's."""
    return pipe._runs_user_code


def placement_of(pipe: Pipe) -> Placement:
    """`Placement.ON_CALLER` if some stage must run on the consumer's thread, and only when it asks for a batch."""
    return Placement.ON_CALLER if any(part._needs_caller for part in all_pipes(pipe)) else Placement.ANYWHERE


def seed_types_of(pipe: Pipe) -> list[TypeName] | None:
    """Every type that the seeds of ``pipe`` can have, if they are typed and that is known."""
    parts = [*upstream_pipes(pipe)]
    items = items_of(parts[-1])
    return [*sets_by_type(items)] if isinstance(items, HeteroItemSet) and not any(map(runs_user_code, parts)) else None
