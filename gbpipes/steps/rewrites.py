"""The rewrites: each takes a list of steps and returns a faster one that gives the same bits."""

from __future__ import annotations

import dataclasses
import itertools
import re
from typing import TypeGuard

from gbpipes.core.options import only
from gbpipes.engine.step import Boundary, Placement, Read, Step
from gbpipes.kernels import streams
from gbpipes.kernels.cpu.hops import most_rows
from gbpipes.sampling.methods import InEdges, Labor, Uniform
from gbpipes.steps import chunks
from gbpipes.steps.base import SampleStep, insert_conversions
from gbpipes.steps.bounded import BoundedSteps
from gbpipes.steps.checked_late import CheckedLate
from gbpipes.steps.fetch import FetchFeatures
from gbpipes.steps.move import MoveToDevice, OnLoadStream
from gbpipes.steps.negatives import DrawNegatives
from gbpipes.steps.pad import PadSample
from gbpipes.steps.replay import Replay, Replayed
from gbpipes.steps.sampling import ExcludeSeedEdges, SampleLayers
from gbpipes.steps.small_graphs import Collate, PackGraphs, PadGraphs

_LETTERS = {DrawNegatives: "N", SampleLayers: "S", ExcludeSeedEdges: "E", FetchFeatures: "F", PadSample: "P"}
_REPLAYABLE = re.compile("N?SE*(PF|F?E*P)")  # negatives, the sampler, exclusions and the padder, with one fetch


def replay_on_gpu(steps: list[Step]) -> list[Step]:
    """Replay a copy to a GPU, and the sampling and padding after it, as one CUDA graph.

    It goes first, because the other rewrites make steps that work in the host's memory.
    """
    for i, step in enumerate(steps):
        if _is_upload(step) and only(step, "device", "non_blocking", "runs_ahead", "throttle"):
            following = [*itertools.takewhile(lambda later: type(later) in _LETTERS, steps[i + 1 :])]
            if "P" not in (letters := "".join(_LETTERS[type(later)] for later in following)):
                continue
            device = streams.resolve(step.device)
            able = next((j for j, later in enumerate(following) if not later.runs_under_bounds(device)), None)
            if found := _REPLAYABLE.match(letters[:able]):
                run: dict = dict(zip(found[0], following))
                sampling = tuple(later for later, letter in zip(following, found[0]) if letter in "NSE")
                before, replaced, after = steps[:i], steps[i : i + 1 + found.end()], steps[i + 1 + found.end() :]
                replay = Replay(
                    BoundedSteps(device, sampling, run["S"], run["P"], run.get("F")),
                    insert_conversions(sample_on_load_stream(replaced)),
                    step.throttle,
                    runs_ahead=all(own.placement is not Placement.ON_CALLER for own in _until_boundary(before[::-1])),
                    pools_upstream=all(own.placement is Placement.ANYWHERE for own in _until_boundary(after)),
                )
                name = f"Replay({', '.join(map(str, replaced))})"
                return [*before, Replayed(name, replay.open, Placement.ON_CALLER, move=step), *replay_on_gpu(after)]
    return steps


def check_late_on_gpu(steps: list[Step]) -> list[Step]:
    """Let a sampler on a GPU, with its negatives and exclusions, learn of bad IDs when it reads a hop's sizes."""
    moved = False
    for i, (before, step) in enumerate(itertools.pairwise(steps), 1):
        moved = streams.is_gpu(before.device) if isinstance(before, MoveToDevice) else moved
        if type(step) is not SampleLayers or not isinstance(step.options.method, InEdges):  # others may not run twice
            continue
        if moved or step.csc.indices.is_cuda:
            negatives = [before] if type(before) is DrawNegatives and before.drawer.is_plain else []
            exclusions = [*itertools.takewhile(lambda later: isinstance(later, ExcludeSeedEdges), steps[i + 1 :])]
            late = CheckedLate((negatives[0] if negatives else step).name, (*negatives, step, *exclusions))
            return [*steps[: i - len(negatives)], late, *steps[i + 1 + len(exclusions) :]]
    return steps


def fuse_exclusion(steps: list[Step]) -> list[Step]:
    """Let an exclusion edit the layers in place, where an untyped sampler has just made them."""
    fused = list(steps)
    for i, (sampler, step) in enumerate(itertools.pairwise(steps), 1):
        if not (isinstance(sampler, SampleLayers) and isinstance(step, ExcludeSeedEdges)) or sampler.csc.schema.typed:
            continue
        known = only(sampler.options, "fanouts", "method", "weights", "keep_edge_ids", "seed_types_only")
        if (
            known
            and type(sampler.options.method) in (InEdges, Uniform, Labor)
            and only(step.options, "include_reverse")
        ):
            fused[i] = dataclasses.replace(step, in_place=True)
    return fused


def pad_in_place(steps: list[Step]) -> list[Step]:
    """Let a padder extend the memory of layers and features that no user's code or boundary has held."""
    result = list(steps)
    for i, step in enumerate(steps):
        if not isinstance(step, PadSample):
            continue
        parts = set()
        for j in reversed(range(i)):
            earlier = steps[j]
            if earlier.runs_user_code or isinstance(earlier, (Boundary, PadSample)):
                break
            if isinstance(earlier, SampleLayers):
                parts.add("layers")
            elif isinstance(earlier, FetchFeatures):
                parts.add("features")
                result[j] = dataclasses.replace(earlier, room=step.sizes.axes())
        result[i] = dataclasses.replace(step, in_place=frozenset(parts))
    return result


def defer_collate(steps: list[Step]) -> list[Step]:
    """Hand small graphs uncopied to a padder or a packer, which copies them once, into the padded batch."""
    following = [*steps[1:], None]
    return [
        step
        for step, later in zip(steps, following)
        if not (isinstance(step, Collate) and isinstance(later, (PadGraphs, PackGraphs)))
    ]


def sample_in_chunks(steps: list[Step]) -> list[Step]:
    """Sample small batches several in a call, if they come straight from the source and a loader chooses the threads.

    It follows the rewrites that look for a `SampleLayers`, because it hides that step.
    """
    source, sampler, *later = *steps, None
    if not (isinstance(source, Read) and source.batch_size and isinstance(sampler, SampleStep)):
        return steps
    loader = next((step for step in later if isinstance(step, Boundary)), None)
    if loader is None or not loader.chooses_threads or not (fanouts := sampler.fanouts_together):
        return steps
    is_small = most_rows(source.batch_size, fanouts) <= chunks.MOST_ROWS
    return [source, chunks.SampleInChunks.of(sampler), *steps[2:]] if is_small else steps


def fetch_into_pinned(steps: list[Step]) -> list[Step]:
    """Read features straight into pinned memory where a copy to a GPU follows, so that the host copies them once."""
    result, destination = [], None
    for step in reversed(steps):
        if isinstance(step, MoveToDevice):
            destination = step.device if _is_upload(step) else None
        elif step.runs_user_code or isinstance(step, Boundary):  # which could keep any number of pinned blocks
            destination = None
        elif isinstance(step, FetchFeatures) and destination is not None:
            step = dataclasses.replace(step, destination=destination)
        result.append(step)
    return result[::-1]


def sample_on_load_stream(steps: list[Step]) -> list[Step]:
    """Run the built-in steps after a copy to a GPU on a stream of their own, if they run ahead of the consumer.

    It goes last, because it hides those steps from other rewrites.
    """
    for i, step in enumerate(steps):
        move = step.move if isinstance(step, Replayed) else step
        if _is_upload(move) and move.runs_ahead and (run := [*itertools.takewhile(_is_built_in, steps[i + 1 :])]):
            before = dataclasses.replace(move, feeds_load_stream=True) if step is move else step
            aside = OnLoadStream(move.device, insert_conversions(run))
            return [*steps[:i], before, aside, *sample_on_load_stream(steps[i + 1 + len(run) :])]
    return steps


REWRITES = (
    replay_on_gpu,
    check_late_on_gpu,
    fuse_exclusion,
    pad_in_place,
    defer_collate,
    sample_in_chunks,
    fetch_into_pinned,
    sample_on_load_stream,
)


def _is_upload(step: Step) -> TypeGuard[MoveToDevice]:
    return isinstance(step, MoveToDevice) and streams.is_gpu(step.device)


def _is_built_in(step: Step) -> bool:
    return isinstance(step, SampleStep) and not step.runs_user_code and step.placement is Placement.ANYWHERE


def _until_boundary(steps: list[Step]) -> list[Step]:
    """``steps`` up to the first boundary or source."""
    return [*itertools.takewhile(lambda step: not isinstance(step, (Boundary, Read)), steps)]
