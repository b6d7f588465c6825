"""How far the consumer is in a pass, and which of several passes over a pipe its state describes."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

from gbpipes.core.errors import check_int
from gbpipes.pipes.chain import all_pipes, epochs_of, sources_of
from gbpipes.pipes.lightning import Saved, is_followed

if TYPE_CHECKING:
    from gbpipes.pipes.base import Pipe


@dataclasses.dataclass(slots=True, eq=False)
class Progress:
    """How far the consumer is in one pass."""

    sources: dict[int, dict[str, Any]]
    """What the sources saved just before the pass began, by their place in `all_pipes`."""
    cursor: Any = None
    begun: bool = True
    """False for a loaded state, until the next pass takes it up."""
    ended: bool = False
    stages: list[dict[str, Any]] | None = None
    """The stages' descriptions, cached because torchdata asks for a state after every batch."""
    delivered: int = 0
    is_open: bool = False
    """Whether the pass's iterator can still deliver batches."""
    bookmark: Bookmark | None = None
    interrupted: list[tuple[Bookmark, Progress]] = dataclasses.field(default_factory=list)
    """The passes over this pipe, or one before it, that were open when this one began."""
    is_taken_back: bool = False
    """Whether `set_epoch` came before the first batch, so that the iterator must begin anew."""
    for_trainer: bool = False
    """Whether Lightning's training loop reads this pass. It alone says when the next epoch begins."""
    reads_ahead: bool = False
    """Whether the consumer holds the last delivered batch back, which a state must then not count."""
    cursor_before: Any = None

    @property
    def consumed(self) -> Any:
        """The cursor after the last batch that the consumer has used."""
        return self.cursor_before if self.reads_ahead and self.delivered and not self.ended else self.cursor

    @property
    def epoch(self) -> int | None:
        """The epoch of the pipe's first source."""
        return self.sources[max(self.sources)]["epoch"] if self.sources else None

    def skip_used_epochs(self, pipe: Pipe) -> None:
        """Once a loaded pass has taken its epoch, go past those that other passes took before the state was saved."""
        for i, saved in self.sources.items():
            if "next_epoch" in saved and (epochs := epochs_of(all_pipes(pipe)[i])) is not None:
                epochs.upcoming = saved.pop("next_epoch")

    def advance(self, cursor: Any) -> None:
        """Count a delivered batch. The pass that delivered last is the one that a state describes."""
        self.cursor_before, self.cursor, bookmark = self.cursor, cursor, self.bookmark
        self.delivered += 1
        if bookmark and bookmark.progress is not self and bookmark.progress is not None and bookmark.progress.begun:
            bookmark.progress = self

    def close(self) -> None:
        """End the pass. If it read at most one batch, like ``next(iter(pipe))``, states describe the earlier pass."""
        bookmark, interrupted = self.bookmark, [entry for entry in self.interrupted if entry[1].is_open]
        self.is_open, self.bookmark, self.interrupted = False, None, []
        if bookmark is None or bookmark.progress is not self or self.ended:
            return
        if self.delivered > 1:
            self.interrupted = interrupted
            return
        for own, earlier in interrupted:
            own.progress = earlier


INSIDE = Progress({})
"""Marks a pipe whose batches last went into another pipe, which alone knows how many were delivered."""


@dataclasses.dataclass(eq=False)
class Bookmark:
    """A pipe's pointer to the pass that its ``state_dict`` describes, if there has been one."""

    progress: Progress | None = None

    def for_a_copy(self) -> Bookmark:
        """The bookmark of a copy of the pipe, which keeps only a state that was loaded and not yet taken up."""
        return Bookmark(None if self.progress is None or self.progress.begun else self.progress)


def bookmark_of(pipe: Pipe) -> Bookmark:
    """The pipe's `Bookmark`. It is made on first use, since a subclass need not call ``__init__``."""
    return vars(pipe).setdefault("_bookmark", Bookmark())


def loaded_state(pipe: Pipe) -> Saved | None:
    """The state that was loaded into ``pipe``, if no pass has taken it up."""
    progress = bookmark_of(pipe).progress
    if progress is None or progress.begun or progress.epoch is None:
        return None
    return Saved(progress.epoch, progress.cursor is not None)


def set_epoch(pipe: Pipe, epoch: int, keep_place: bool = True) -> None:
    """`EpochSetter.set_epoch`. Without ``keep_place``, a loaded state's place is cleared in any epoch."""
    bookmark = bookmark_of(pipe)
    unread = bookmark.progress
    if unread is not None and unread is not INSIDE and not (unread.delivered or unread.ended):
        unread.is_taken_back, bookmark.progress = True, None
        if keep_place and unread.epoch == epoch and unread.cursor is not None:
            bookmark.progress = Progress(unread.sources, unread.cursor, begun=False)
    for epochs in sources_of(pipe).values():
        epochs.upcoming = epoch


class EpochSetter:
    """A pipe's ``sampler``, for training loops that call ``loader.sampler.set_epoch(epoch)``."""

    def __init__(self, pipe: Pipe) -> None:
        self._pipe = pipe

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch, counted from 0. Later passes count on from it.

        That includes the latest iterator, if no batch has been read from it. A loaded state keeps its place if it
        was saved in this epoch, and otherwise only its seed and sizes.
        """
        if not is_followed(self._pipe):
            set_epoch(self._pipe, check_int("epoch", epoch, 0))


def begin_pass(pipe: Pipe) -> Progress:
    """Start counting a pass over ``pipe``: the loaded one, if there is one."""
    parts = all_pipes(pipe)
    own, *upstream = bookmarks = [*map(bookmark_of, parts)]
    interrupted = [(mark, mark.progress) for mark in bookmarks if mark.progress is not None and mark.progress.is_open]
    for part, mark in zip(parts[1:], upstream):
        if mark.progress is not None and not mark.progress.begun:
            raise RuntimeError(
                f"A state was loaded into a {type(part).__name__}, but the loop is over the {type(pipe).__name__} "
                "that follows it. Call load_state_dict on the one that you iterate."
            )
        mark.progress = INSIDE
    progress = own.progress
    if progress is None or progress.begun:
        saved = {i: part._save() for i, part in enumerate(parts) if epochs_of(part) is not None}
        progress = own.progress = Progress(saved)
    else:
        progress.begun = True
        for i, entry in progress.sources.items():  # another loader may have used a source meanwhile
            parts[i]._restore(entry)
    progress.bookmark, progress.interrupted = own, interrupted
    return progress
