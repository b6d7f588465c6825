"""The stage that reads features."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from gbpipes.collective.group import Group
from gbpipes.core.errors import BadTypeError, check_flag, describe, gb_warning
from gbpipes.core.types import type_name
from gbpipes.engine.step import Placement, RunOptions, Step
from gbpipes.features.base import FeatureKey, FeatureStore, requires_grad
from gbpipes.features.sharded import ShardedFeature
from gbpipes.graph.sharded import ShardedGraph
from gbpipes.pipes.chain import upstream_pipes
from gbpipes.pipes.transform import MiniBatchTransformer
from gbpipes.steps.fetch import FetchFeatures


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
        self._keys = (*_parse("node", node_feature_keys), *_parse("edge", edge_feature_keys))
        if self._keys and not hasattr(feature_store, "read"):
            raise BadTypeError(
                f"feature_store must be a FeatureStore, but is {describe(feature_store)}. "
                "Wrap tensors as BasicFeatureStore({('node', None, 'x'): x})."
            )

    @property
    def _runs_user_code(self) -> bool:
        store, own = self.feature_store, [key for key in self._keys if key not in self._collective]
        return bool(own) and not (isinstance(store, FeatureStore) and all(map(store._thread_safe, own)))

    @property
    def _needs_caller(self) -> bool:
        return bool(self._collective or self._trained)

    @property
    def _collective(self) -> frozenset[FeatureKey]:
        """The features that all ranks must read together."""
        return frozenset(key for key in self._keys if getattr(_feature(self.feature_store, key), "_collective", False))

    @property
    def _trained(self) -> list[FeatureKey]:
        """The features that an optimiser changes between batches."""
        return [key for key in self._keys if requires_grad(_feature(self.feature_store, key))]

    def _step(self, options: RunOptions) -> Step:
        if options.buffered and not options.calibrating and self._trained:
            gb_warning(
                f"The feature {tuple(self._trained[0])} requires gradients, but a later buffer or prefetch reads it "
                "before the optimiser's last steps. Put fetch_feature after those."
            )
        theirs = self._runs_user_code
        groups = () if theirs or options.calibrating else self._groups_ahead()
        on_caller = self._needs_caller and not groups
        placement = Placement.ON_CALLER if on_caller else Placement.IN_ORDER if theirs else Placement.ANYWHERE
        return FetchFeatures(
            "fetch_feature",
            self.feature_store,
            self._keys,
            self._collective,
            theirs,
            placement,
            groups=groups,
            warnings=self._warnings,
            max_uva_threads=options.max_uva_threads,
        )

    def _groups_ahead(self) -> tuple[Group, ...]:
        """The groups of the sharded features, if they are read ahead of the loop along with a sharded graph."""
        collective = self._collective
        features: list[Any] = [self.feature_store[key] for key in self._keys if key in collective]
        if not features or self._trained or not all(type(feature) is ShardedFeature for feature in features):
            return ()
        if not any(isinstance(vars(part).get("graph"), ShardedGraph) for part in upstream_pipes(self)):
            return ()
        return tuple(dict.fromkeys(feature._group for feature in features))


def _parse(domain: str, keys: Any) -> list[FeatureKey]:
    parsed = []
    for kind, names in keys.items() if isinstance(keys, Mapping) else [(None, () if keys is None else keys)]:
        if isinstance(names, str) or not isinstance(names, Iterable):
            raise BadTypeError(
                f"{domain}_feature_keys must be a list of names, or a dict of such lists by type, "
                f"but has {describe(names)} in place of a list."
            )
        parsed += [FeatureKey(domain, type_name(kind), name) for name in names]
    return parsed


def _feature(store: Any, key: FeatureKey) -> Any:
    try:
        return store[key]
    except (KeyError, TypeError, NotImplementedError):  # reading reports a bad key, and a store may only define read
        return None
