"""Noisy nodes and noisy edges: corrupting categorical features, for a model to restore."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from gbpipes.core.errors import BadTypeError, BadValueError, check_int, check_probability, describe
from gbpipes.core.keys import BatchContext, derive_key
from gbpipes.core.record import replace
from gbpipes.core.types import attribute_key, to_typed
from gbpipes.engine.step import RunOptions, Step
from gbpipes.kernels.cpu.collate import redraw
from gbpipes.packing.graph_batch import GraphBatch, spelled
from gbpipes.packing.graph_columns import Field
from gbpipes.packing.graph_levels import check_known
from gbpipes.padding.rows import IGNORED_LABEL
from gbpipes.pipes.base import Stage
from gbpipes.steps.base import Call


class FeatureCorrupter(Stage):
    """Redraws some entries of categorical attributes, and keeps the true ones as ``clean_<name>``.

    Functional form: ``corrupt_features``. This is the denoising task of Noisy Nodes (Godwin et al., 2022). Each
    entry of a real row is, with the given probability, drawn anew and uniformly from its column's categories.
    Padding is left alone, and its clean values are -100, which cross-entropy ignores.

    Args:
        datapipe: Yields `GraphBatch`es, padded or not.
        vocabularies: By name or ``(type, name)``, the number of categories in each column, or in all.
        probability: Of an entry being redrawn.

    >>> from gbpipes import GraphSet, ItemSampler
    >>> graphs = GraphSet.from_arrays([3], x=[7, 7, 7])
    >>> (batch,) = ItemSampler(graphs, 1).corrupt_features({"x": 1}, probability=1.0)
    >>> batch.x.tolist(), batch.clean_x.tolist()
    ([0, 0, 0], [7, 7, 7])
    """

    _options = ("probability", "vocabularies")

    def __init__(
        self, datapipe: Iterable[Any], vocabularies: Mapping[Any, int | Sequence[int]], probability: float = 0.05
    ) -> None:
        if not isinstance(vocabularies, Mapping):
            raise BadTypeError(
                f"vocabularies must be a dict such as {{'x': [119, 5]}}, but is {describe(vocabularies)}."
            )
        super().__init__(datapipe)
        self.probability = check_probability("probability", probability)
        self.vocabularies = {
            attribute_key(key): [
                check_int(f"A size in vocabularies[{key!r}]", size, 1) for size in np.atleast_1d(sizes).tolist()
            ]
            for key, sizes in vocabularies.items()
        }

    def _step(self, options: RunOptions) -> Step:
        return Call(type(self).__name__, self._apply, runs_user_code=False)

    def _apply(self, batch: Any, context: BatchContext) -> GraphBatch:
        if not isinstance(batch, GraphBatch):
            raise BadTypeError(f"corrupt_features needs GraphBatches, but got {describe(batch)}.")
        tensors = dict(batch._tensors())
        check_known("vocabularies", self.vocabularies, [*tensors])
        key, result = context.next_key("noise"), replace(batch)
        for field, clean in tensors.items():
            vocabulary = self.vocabularies.get((field.owner, field.name), self.vocabularies.get(field.name))
            if vocabulary is None:
                continue
            real = to_typed(getattr(batch, f"{field.level}s_mask")).get(field.axis[1])
            if real is None:
                real = torch.ones(len(clean), dtype=torch.bool, device=clean.device)
            own_key = derive_key(key, field.name, str(field.owner))
            _set(result, field, corrupted(field.name, clean, real, vocabulary, self.probability, own_key))
            target = field._replace(name=f"clean_{field.name}")
            if target in result._layout:
                raise BadValueError(f"{field.name!r} has been corrupted already. Name it in one stage only.")
            _set(result, target, with_padding(clean.long(), real, IGNORED_LABEL))
            result._layout += (target,)
        return result


def corrupted(
    name: str, clean: torch.Tensor, real: torch.Tensor, vocabulary: Sequence[int], probability: float, key: int
) -> torch.Tensor:
    """A copy of ``clean`` with entries redrawn in the rows where ``real`` is true."""
    width = clean.shape[real.ndim :].numel()
    if clean.is_floating_point() or clean.is_complex() or clean.dtype == torch.bool:
        raise BadTypeError(f"Only categories can be redrawn, but {name!r} has dtype {clean.dtype}. Store integers.")
    if len(vocabulary) not in (1, width) or max(vocabulary) - 1 > torch.iinfo(clean.dtype).max:
        raise BadValueError(
            f"{name!r} needs a vocabulary size for each of its {width} columns, or one for all, within the range of "
            f"{clean.dtype}, but got {list(vocabulary)}."
        )
    values = clean.to("cpu", torch.int64, copy=True).contiguous()
    sizes = np.broadcast_to(np.array(vocabulary, np.int64), width).copy()
    redraw(values.numpy().reshape(real.numel(), width), real.cpu().numpy().reshape(-1), sizes, probability, key)
    return values.to(clean.device, clean.dtype)


def with_padding(values: torch.Tensor, real: torch.Tensor, pad_value: float) -> torch.Tensor:
    """A copy of ``values`` that holds ``pad_value`` in the rows where ``real`` is false."""
    return values.masked_fill(~real.view(*real.shape, *[1] * (values.ndim - real.ndim)), pad_value)


def _set(batch: GraphBatch, field: Field, tensor: torch.Tensor) -> None:
    setattr(batch, field.name, spelled({**to_typed(vars(batch).get(field.name)), field.owner: tensor}))
