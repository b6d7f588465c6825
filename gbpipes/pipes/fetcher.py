"""The stage that reads features."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from gbpipes.batch.minibatch import MiniBatch, check_minibatch
from gbpipes.batch.subgraph import SampledSubgraph
from gbpipes.core.errors import BadTypeError, BadValueError, check_flag, describe, gb_warning
from gbpipes.core.keys import BatchContext
from gbpipes.core.types import TypeName, to_typed, type_name
from gbpipes.engine.run import Runs
from gbpipes.features.base import FeatureStore, requires_grad
from gbpipes.kernels.cpu.buffers import room_to_extend
from gbpipes.padding.rows import count_real, pad_rows, pad_value
from gbpipes.padding.sizes import Axes
from gbpipes.pipes.base import is_built_in
from gbpipes.pipes.transform import MiniBatchTransformer
from gbpipes.sampling.reverse import reversed_name

Keys = list[tuple[TypeName, str]]


class FeatureFetcher(MiniBatchTransformer):
    """Reads features at ``input_nodes`` and at each layer's edges. Functional form: ``fetch_feature``.

    It sets ``node_features``, and ``edge_features`` with a dict for each layer, keyed by name or by
    ``(type, name)``. Both are replaced, so name all features in one stage. In a padded batch the padding rows get the
    pad value, and are not read. A feature that requires gradients is read on the consumer's thread when it asks for
    the batch, and so after the optimiser's last step.

    Args:
        datapipe: The upstream pipe.
        feature_store: A `FeatureStore`.
        node_feature_keys, edge_feature_keys: A list of names, or on a typed graph a dict of lists by type.
        overlap_fetch: This tuned GraphBolt's internals, and has no effect.
        cooperative: Not supported.
    """

    _options = ("node_feature_keys", "edge_feature_keys")

    def __init__(
        self,
        datapipe: Iterable[Any],
        feature_store: FeatureStore,
        node_feature_keys: Any = None,
        edge_feature_keys: Any = None,
        overlap_fetch: bool = True,
        cooperative: bool = False,
    ) -> None:
        if check_flag("cooperative", cooperative):
            raise NotImplementedError("Cooperative fetching across GPUs is not supported. Use ShardedFeature.")
        super().__init__(datapipe)
        self.feature_store = feature_store
        self.node_feature_keys, self.edge_feature_keys = node_feature_keys, edge_feature_keys
        self._keys = {"node": _parse("node", node_feature_keys), "edge": _parse("edge", edge_feature_keys)}
        self._wanted = [(domain, *key) for domain, keys in self._keys.items() for key in keys]
        if self._wanted and not hasattr(feature_store, "read"):
            raise BadTypeError(
                f"feature_store must be a FeatureStore, but is {describe(feature_store)}. "
                "Wrap tensors as BasicFeatureStore({('node', None, 'x'): x})."
            )
        self._slots: Axes = {}
        """The sizes of a padder that follows. Rows are read into memory with room for its padding."""
        self._prepare(None)

    def _prepare(self, run: Any) -> None:
        store = self.feature_store
        self._collective = {key for key in self._wanted if getattr(_feature(store, key), "_collective", False)}
        own = [key for key in self._wanted if key not in self._collective]
        self._all_ours = not own or (isinstance(store, FeatureStore) and all(map(store._thread_safe, own)))
        self._trained = [key for key in own if requires_grad(_feature(store, key))]
        if self._trained and run is not None and run.buffered and not run.calibrating:
            gb_warning(
                f"The feature {self._trained[0]} requires gradients, but a later buffer or prefetch reads it before "
                "the optimiser's last steps. Put fetch_feature after those."
            )

    @property
    def _reads_edge_ids(self) -> bool:  # type: ignore[override]
        return bool(self._keys["edge"])

    @property
    def _is_users(self) -> bool:
        return not (self._all_ours and is_built_in(self))

    @property
    def _runs(self) -> Runs:
        return Runs.ON_CALLER if self._collective or self._trained else super()._runs

    def _apply(self, batch: Any, context: BatchContext) -> MiniBatch:
        check_minibatch(batch, "fetch_feature")
        if tuple((context.pad_values or {}).items()) != (held := vars(batch).get("_pad_values", ())):
            context.pad_values = dict(held) or context.pad_values  # the batch was padded in another pipe
        nodes = self._read("node", 0, batch.input_nodes, batch.input_nodes_mask, context)
        edges = [
            self._read("edge", i, _edge_ids(layer), layer.edges_mask, context, vars(layer).get("_out_edges", False))
            if self._keys["edge"]
            else {}
            for i, layer in enumerate(batch.sampled_subgraphs or ())
        ]
        return batch._with(node_features=nodes, edge_features=edges)

    def _read(
        self, domain: str, layer: int, ids: Any, masks: Any, context: BatchContext, turned: bool = False
    ) -> dict[Any, torch.Tensor]:
        """The features at ``ids``. A ``turned`` layer holds out-edges, under their types' reversed names."""
        ids, masks, features = to_typed(ids), to_typed(masks), {}
        ids = {type_name(key): value for key, value in ids.items()}
        for kind, name in self._keys[domain]:
            if ids and (kind is None) != (None in ids):
                wanted = "a list of names, as the batch has no types" if None in ids else f"a dict by type: {list(ids)}"
                raise BadTypeError(f"{domain}_feature_keys must be {wanted}.")
            held = reversed_name(kind) if turned else kind
            if ids.get(held) is None or (context.calibrating and (domain, kind, name) in self._collective):
                self._check_exists(domain, kind, name)
                continue
            key, wanted_ids = name if kind is None else (held, name), ids[held]
            if held not in masks:
                with room_to_extend(len(wanted_ids), self._slots.get(f"{domain}s:{layer}", {}).get(held, 0)):
                    features[key] = self.feature_store.read(domain, kind, name, wanted_ids)
                continue
            count = count_real(masks[held])
            with room_to_extend(count, wanted_ids.shape[0]):
                real = self.feature_store.read(domain, kind, name, wanted_ids[:count])
            features[key] = pad_rows(
                real, wanted_ids.shape[0], pad_value(context.pad_values or {}, key, real.dtype), not self._is_users
            )
        return features

    def _check_exists(self, domain: str, kind: TypeName, name: str) -> None:
        """A type that a batch lacks is passed over, but a misspelt one must not be."""
        if kind is not None and type(self.feature_store).read is FeatureStore.read:
            self.feature_store[domain, kind, name]


def _parse(domain: str, keys: Any) -> Keys:
    parsed: Keys = []
    for kind, names in keys.items() if isinstance(keys, Mapping) else [(None, () if keys is None else keys)]:
        if isinstance(names, str) or not isinstance(names, Iterable):
            raise BadTypeError(
                f"{domain}_feature_keys must be a list of names, or a dict of such lists by type, "
                f"but has {describe(names)} in place of a list."
            )
        parsed += [(type_name(kind), name) for name in names]
    return parsed


def _feature(store: Any, key: tuple[str, TypeName, str]) -> Any:
    try:
        return store[key]
    except (KeyError, TypeError, NotImplementedError):  # reading reports a bad key, and a store may only define read
        return None


def _edge_ids(layer: SampledSubgraph) -> Any:
    if layer.original_edge_ids is None or layer._ids_are_positions:
        raise BadValueError(
            "Edge features are read by edge ID, but the graph does not record which edge is which. Build it with "
            "from_edges, or with include_original_edge_id=True, or give it an ORIGINAL_EDGE_ID edge attribute."
        )
    return layer.original_edge_ids
