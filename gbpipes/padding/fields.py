"""A batch as a flat list of fields, each along one axis, so that padding, trimming and unpadding treat all alike."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any, NamedTuple

import torch

from gbpipes.batch.minibatch import FIELDS, MiniBatch
from gbpipes.core.errors import BadTypeError, BadValueError, describe
from gbpipes.core.record import Record
from gbpipes.core.types import TypeName, ends_of, from_typed, of_type, to_typed
from gbpipes.padding.sizes import Axes, Counts, split_axis

Path = tuple[Any, ...]

SEED_FIELDS = (
    *("seeds", "seed_nodes", "node_pairs", "negative_srcs", "negative_dsts", "labels", "indexes"),
    *("compacted_seeds", "compacted_node_pairs", "compacted_negative_srcs", "compacted_negative_dsts"),
)
_LAYER_FIELDS = (
    *("sampled_csc", "original_row_node_ids", "original_column_node_ids", "original_edge_ids"),
    *("edges_mask", "rows_mask", "columns_mask"),
)
REMOVE: Any = object()


class Field(NamedTuple):
    """One attribute of a batch or a layer, or one feature."""

    path: Path
    axis: str
    values: dict[TypeName, Any]
    """By type: a tensor, the two of ``node_pairs``, or ``None`` for a side without negatives."""
    is_feature: bool = False
    """Then there is one type, which the feature's key names."""
    is_extra: bool = False

    @property
    def name(self) -> str:
        """The path with dots."""
        return ".".join(map(str, self.path))

    def spelled(self, values: dict[TypeName, Any]) -> Any:
        """New ``values`` in the form that the batch holds."""
        return next(iter(values.values())) if self.is_feature else from_typed(values)


def length_of(value: Any) -> int:
    """The rows of a field's value."""
    return (value[0] if isinstance(value, (tuple, list)) else value).shape[0]


def seeds_of(batch: MiniBatch) -> dict[TypeName, Any]:
    """The field that defines the seeds' axis, by type."""
    return to_typed(batch.seeds if batch.node_pairs is None else batch.node_pairs)


def is_node_batch(batch: MiniBatch) -> bool:
    """Whether the seeds are nodes, and so the first columns of the last layer."""
    return batch.node_pairs is None and all(ids.ndim == 1 for ids in seeds_of(batch).values())


def measure(batch: MiniBatch) -> Axes:
    """The batch's counts along each axis."""
    if batch.input_nodes_mask is not None or "_real_rows" in vars(batch):
        raise BadValueError("This batch is already padded. Pad once, or call unpad() first.")
    used: Axes = {"seeds": {key: length_of(_checked("seeds", ids)) for key, ids in seeds_of(batch).items()}}
    layers = batch.sampled_subgraphs or ()
    if batch.input_nodes is not None:
        used["nodes:0"] = _lengths(batch.input_nodes)
    for i, layer in enumerate(layers):
        if layer.original_row_node_ids is None or layer.original_column_node_ids is None:
            raise BadValueError(f"Layer {i} has no row or column IDs, so it cannot be padded. Compact it first.")
        rows, columns = _lengths(layer.original_row_node_ids), _lengths(layer.original_column_node_ids)
        outer = used.setdefault(f"nodes:{i}", rows)
        if any(outer.get(key, 0) != rows.get(key, 0) for key in outer.keys() | rows.keys()):
            source = f"layer {i - 1} has columns" if i else "there are input_nodes"
            raise BadValueError(
                f"Layer {i} has {from_typed(rows)} rows, but {source}: {from_typed(outer)}. They must agree."
            )
        used[f"nodes:{i + 1}"] = {key: columns.get(key, 0) for key in rows | columns}
        used[f"edges:{i}"] = {key: csc.indices.shape[0] for key, csc in to_typed(layer.sampled_csc).items()}
        for key, csc in to_typed(layer.sampled_csc).items():
            if csc.indptr.shape[0] != columns.get(ends_of(key)[1], 0) + 1:
                raise BadValueError(f"The indptr of layer {i}{of_type(key)} does not match the layer's columns.")
    return used


def _has_rows(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim > 0 and value.layout == torch.strided


def _checked(name: str, value: Any) -> Any:
    """A field's value for one type, if it has rows that can be padded."""
    is_pair = name.endswith(("node_pairs", "seeds")) and isinstance(value, (tuple, list)) and len(value) == 2
    for part in value if is_pair else [value]:
        if not _has_rows(part):
            raise BadTypeError(
                f"Only dense tensors with rows can be padded, but {name} is {describe(part)}. Convert it, or set it "
                "after pad_to_fixed_size."
            )
    return value


def _lengths(ids: Any) -> Counts:
    return {key: value.shape[0] for key, value in to_typed(ids).items()}


def fields_of(batch: MiniBatch, used: Axes, extra_axes: Mapping[str, str]) -> list[Field]:
    """Every field but ``sampled_csc`` and those of constant size."""
    fields = own_fields_of(batch)
    for extra in extras_of(batch, used):
        for value in extra.values.values():
            _checked(str(extra.path[-1]), value)
        axis = extra_axes.get(extra.name) or _usual_axis(batch, extra, used)
        if axis != "constant":
            fields.append(extra._replace(axis=axis))
    return fields


def role_of(batch: MiniBatch, extra: Field) -> str | None:
    """``"owners"`` or ``"walks"`` for what a stage made, and ``"given"`` for what is older than the layers."""
    return "given" if extra.path == ("timestamp",) else dict(batch._roles).get(extra.path[0])


def is_per_link(batch: MiniBatch, axis: str) -> bool:
    """Whether an attribute along ``axis`` has a row for each link, or for each positive link.

    Both are padded to the seeds' slots, so that ``indexes`` can look them up whatever the number of negatives.
    """
    base, multiple = split_axis(axis)
    return base == "seeds" and multiple.numerator == 1 and batch.node_pairs is None and not is_node_batch(batch)


def _usual_axis(batch: MiniBatch, extra: Field, used: Axes) -> str:
    """The axis of an attribute that the sizes do not list. One batch's lengths cannot tell, as they may coincide."""
    axes = possible_axes(batch, extra, used)
    if extra.path[0] == "sampled_subgraphs":
        usual = f"edges:{extra.path[1]}"
    else:
        usual = "nodes:0" if role_of(batch, extra) == "owners" else "seeds"
    if usual == "seeds" and follows_positives(batch, extra):
        return usual
    if usual not in axes:
        raise BadValueError(
            f"The fixed sizes do not say how to pad the attribute {extra.name}, which does not follow {usual}. Use "
            f"sizes='auto', or name its axis, as in FixedSizes(..., extras={ {extra.name: (*axes, 'constant')[0]} })."
        )
    return usual


def follows_positives(batch: MiniBatch, extra: Field) -> bool:
    """Whether ``extra`` has a row for each positive of a batch whose seeds include negatives."""
    indexes = to_typed(vars(batch).get("indexes"))
    if not extra.values.keys() <= indexes.keys():
        return False
    return all(len(value) == _num_positives(indexes[key], len(value)) for key, value in extra.values.items())


def _num_positives(indexes: torch.Tensor, likely: int) -> int:
    if not indexes.is_cpu:  # reading it would stall the GPU
        return likely if likely and len(indexes) % likely == 0 else len(indexes)
    return int(indexes.numpy()[-1]) + 1 if len(indexes) else 0


def own_fields_of(batch: MiniBatch) -> list[Field]:
    """The fields that the library knows, but for ``sampled_csc``."""
    held = vars(batch)
    fields = [Field((name,), "seeds", to_typed(held[name])) for name in SEED_FIELDS if held.get(name) is not None]
    if batch.input_nodes is not None:
        fields.append(Field(("input_nodes",), "nodes:0", to_typed(batch.input_nodes)))
    for i, layer in enumerate(batch.sampled_subgraphs or ()):
        axes = {"row_node": f"nodes:{i}", "column_node": f"nodes:{i + 1}", "edge": f"edges:{i}"}
        for kind, axis in axes.items():
            ids = getattr(layer, f"original_{kind}_ids")
            if ids is not None:
                fields.append(Field(("sampled_subgraphs", i, f"original_{kind}_ids"), axis, to_typed(ids)))
    fields += features_of(batch)
    for field in fields:
        for value in field.values.values():
            if value is not None and not _has_rows(value):
                _checked(field.name, value)
    return fields


def features_of(batch: MiniBatch) -> list[Field]:
    """The node and edge features."""
    groups: list[tuple[Path, str, Any]] = [(("node_features",), "nodes:0", batch.node_features)]
    groups += [(("edge_features", i), f"edges:{i}", layer) for i, layer in enumerate(batch.edge_features or ())]
    return [
        Field((*path, key), axis, {key[0] if isinstance(key, tuple) else None: value}, is_feature=True)
        for path, axis, features in groups
        for key, value in (features or {}).items()
    ]


def extras_of(batch: MiniBatch, used: Axes) -> Iterator[Field]:
    """The tensors in attributes that are not the library's own, with no axis yet."""
    for name, value in vars(batch).items():
        if name not in FIELDS:
            yield from _extras_in((name,), value, used)
    for i, layer in enumerate(batch.sampled_subgraphs or ()):
        for name, value in vars(layer).items():
            if name not in _LAYER_FIELDS:
                yield from _extras_in(("sampled_subgraphs", i, name), value, used)


def _extras_in(path: Path, value: Any, used: Axes) -> Iterator[Field]:
    def has_rows(item: Any) -> bool:
        return isinstance(item, torch.Tensor) and item.ndim > 0

    if has_rows(value):
        yield Field(path, "", {None: value}, is_extra=True)
    elif isinstance(value, dict):
        if value and all(map(has_rows, value.values())) and any(value.keys() <= c.keys() for c in used.values()):
            yield Field(path, "", value, is_extra=True)
        else:
            for key, item in value.items():
                yield from _extras_in((*path, key), item, used)
    elif isinstance(value, (list, tuple)):
        for i, item in enumerate(value):
            yield from _extras_in((*path, i), item, used)


def possible_axes(batch: MiniBatch, extra: Field, used: Axes) -> list[str]:
    """The axes as long as ``extra``, likeliest first: those of its own layer, the seeds, and then the rest."""
    lengths = {key: value.shape[0] for key, value in extra.values.items()}
    axes = [axis for axis, counts in used.items() if all(counts.get(key) == n for key, n in lengths.items())]
    layer = next((step for step in extra.path if isinstance(step, int)), None)
    preferred = ["nodes:0"] if role_of(batch, extra) == "owners" else [f"edges:{layer}", f"nodes:{layer}", "seeds"]
    return sorted(axes, key=lambda axis: preferred.index(axis) if axis in preferred else len(preferred))


def multiple_of_seeds(extra: Field, used: Axes) -> list[str]:
    """The axis of an attribute that has several rows for each seed, or one for each positive, if there is one."""
    seeds = used["seeds"]
    ratios = {Fraction(value.shape[0], seeds[key]) for key, value in extra.values.items() if seeds.get(key)}
    return [f"seeds*{ratios.pop()}"] if len(ratios) == 1 and extra.values.keys() <= seeds.keys() else []


def replaced(root: Any, changes: Mapping[Path, Any]) -> Any:
    """A copy of nested records, dicts and lists, with the values at these paths replaced or, by `REMOVE`, gone."""
    is_sequence = isinstance(root, (list, tuple))
    held: Any = dict(enumerate(root) if is_sequence else vars(root) if isinstance(root, Record) else root)
    below: dict[Any, dict[Path, Any]] = {}
    for path, value in changes.items():
        if len(path) > 1:
            below.setdefault(path[0], {})[path[1:]] = value
        elif value is REMOVE:
            held.pop(path[0], None)
        else:
            held[path[0]] = value
    for step, inner in below.items():
        held[step] = replaced(held[step], inner)
    if is_sequence:
        return type(root)(*held.values()) if hasattr(root, "_fields") else type(root)(held.values())
    return type(root)._of(**held) if isinstance(root, Record) else held


def value_at(root: Any, path: Path) -> Any:
    """The value at ``path``, or ``None`` if it is gone."""
    for step in path:
        if isinstance(root, (list, tuple)):
            root = root[step] if step < len(root) else None
        elif root is not None:
            root = (vars(root) if isinstance(root, Record) else root).get(step)
    return root
