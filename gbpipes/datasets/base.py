"""The base classes of datasets and tasks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from gbpipes.batch.itemset import HeteroItemSet, ItemSet, ItemSetDict
from gbpipes.core.errors import BadValueError, describe
from gbpipes.core.types import to_typed
from gbpipes.features.base import FeatureStore

OGB_SPLITS = ("train", "valid", "test")


class Task:
    """A prediction task on a dataset: its metadata, and its training, validation and test sets."""

    @property
    def metadata(self) -> dict[str, Any]:
        """A dict with such keys as ``name`` and ``num_classes``."""
        raise NotImplementedError

    @property
    def train_set(self) -> ItemSet | HeteroItemSet | None:
        """The items to train on."""
        raise NotImplementedError

    @property
    def validation_set(self) -> ItemSet | HeteroItemSet | None:
        """The items to validate on."""
        raise NotImplementedError

    @property
    def test_set(self) -> ItemSet | HeteroItemSet | None:
        """The items to test on."""
        raise NotImplementedError


class OnDiskTask(Task):
    """A `Task` that holds the given metadata and item sets. A split that does not exist is ``None``."""

    def __init__(self, metadata: dict[str, Any], train_set: Any, validation_set: Any, test_set: Any) -> None:
        self._metadata = metadata
        self._train_set = train_set
        self._validation_set = validation_set
        self._test_set = test_set

    @property
    def metadata(self) -> dict[str, Any]:
        """A dict with such keys as ``name`` and ``num_classes``."""
        return self._metadata

    @property
    def train_set(self) -> Any:
        """The items to train on."""
        return self._train_set

    @property
    def validation_set(self) -> Any:
        """The items to validate on."""
        return self._validation_set

    @property
    def test_set(self) -> Any:
        """The items to test on."""
        return self._test_set

    def __repr__(self) -> str:
        splits = {"train": self._train_set, "validation": self._validation_set, "test": self._test_set}
        sizes = "".join(f", {name}_set={len(items):,} items" for name, items in splits.items() if items is not None)
        return f"{type(self).__name__}(metadata={self._metadata}{sizes})"


class Dataset:
    """A graph with its features and tasks."""

    @property
    def tasks(self) -> list[Any]:
        """The `Task` objects."""
        raise NotImplementedError

    @property
    def graph(self) -> Any:
        """The graph to sample from."""
        raise NotImplementedError

    @property
    def feature(self) -> FeatureStore:
        """The features of nodes, edges and the graph."""
        raise NotImplementedError

    @property
    def dataset_name(self) -> str | None:
        """The dataset's name."""
        raise NotImplementedError

    @property
    def all_nodes_set(self) -> ItemSet | HeteroItemSet | None:
        """Every node, as items for inference."""
        raise NotImplementedError


def all_nodes_of(graph: Any, name: str = "seeds") -> ItemSet | HeteroItemSet:
    """An item set of the node IDs 0 to N-1, for each type if ``graph`` is typed, in the dtype of its ``indices``."""

    def counted(count: int) -> ItemSet:
        return ItemSet(graph.indices.new_tensor(count, device="cpu"), names=name)

    return item_set_of({node_type: counted(count) for node_type, count in to_typed(graph.num_nodes).items()})


def item_set_of(sets: dict[Any, ItemSet]) -> ItemSet | HeteroItemSet:
    """One item set from those by type: the untyped one, a `HeteroItemSet` if they hold ``seeds``, or `ItemSetDict`."""
    if None in sets:
        return sets[None]
    is_final = any("seeds" in (items.names or ()) for items in sets.values())
    return HeteroItemSet(sets) if is_final else ItemSetDict(sets)


def official_split(split: Any) -> list[Any]:
    """The training, validation and test entries of the dict from an OGB dataset's ``get_idx_split()``."""
    if not isinstance(split, Mapping) or not split.keys() >= set(OGB_SPLITS):
        found = f"has {list(split)}" if isinstance(split, Mapping) else f"is {describe(split)}"
        raise BadValueError(f"get_idx_split() must give a dict with the keys {list(OGB_SPLITS)}, but it {found}.")
    return [split[part] for part in OGB_SPLITS]
