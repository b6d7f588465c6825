"""The rewrites: each takes a list of steps and returns a faster one that gives the same bits."""

from __future__ import annotations

import dataclasses
import itertools
import re

from gbpipes.core.options import only
from gbpipes.engine.step import Boundary, Placement, Read, Step
from gbpipes.kernels import streams
from gbpipes.sampling.methods import InEdges, Labor, Uniform
from gbpipes.steps.base import insert_conversions
from gbpipes.steps.bounded import BoundedSteps
from gbpipes.steps.fetch import FetchFeatures
from gbpipes.steps.move import MoveToDevice
from gbpipes.steps.negatives import DrawNegatives
from gbpipes.steps.pad import PadSample
from gbpipes.steps.replay import Replay
from gbpipes.steps.sampling import ExcludeSeedEdges, SampleLayers
from gbpipes.steps.small_graphs import Collate, PackGraphs, PadGraphs

_LETTERS = {DrawNegatives: "N", SampleLayers: "S", ExcludeSeedEdges: "E", FetchFeatures: "F", PadSample: "P"}
_REPLAYABLE = re.compile("N?SE*(PF|F?E*P)")  # negatives, the sampler, exclusions and the padder, with one fetch


def replay_on_gpu(steps: list[Step]) -> list[Step]:
    """Replay a copy to a GPU, and the sampling and padding after it, as one CUDA graph.

    It goes first, because the other rewrites make steps that work in the host's memory.
    """
    for i, step in enumerate(steps):
        if isinstance(step, MoveToDevice) and streams.is_gpu(step.device) and only(step, "device", "non_blocking"):
            following = [*itertools.takewhile(lambda later: type(later) in _LETTERS, steps[i + 1 :])]
            if "P" not in (letters := "".join(_LETTERS[type(later)] for later in following)):
                continue
            device = streams.resolve(step.device)
            able = next((j for j, later in enumerate(following) if not later.runs_under_bounds(device)), None)
            if found := _REPLAYABLE.match(letters[:able]):
                run: dict = dict(zip(found[0], following))
                sampling = tuple(later for later, letter in zip(following, found[0]) if letter in "NSE")
                before, after = steps[:i], steps[i + 1 + found.end() :]
                replay = Replay(
                    BoundedSteps(device, sampling, run["S"], run["P"], run.get("F")),
                    insert_conversions(steps[i : i + 1 + found.end()]),
                    runs_ahead=all(own.placement is not Placement.ON_CALLER for own in _until_boundary(before[::-1])),
                    pools_upstream=all(own.placement is Placement.ANYWHERE for own in _until_boundary(after)),
                )
                return [*before, Boundary(str(replay), replay.open, Placement.ON_CALLER), *replay_on_gpu(after)]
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


REWRITES = replay_on_gpu, fuse_exclusion, pad_in_place, defer_collate


def _until_boundary(steps: list[Step]) -> list[Step]:
    """``steps`` up to the first boundary or source."""
    return [*itertools.takewhile(lambda step: not isinstance(step, (Boundary, Read)), steps)]
