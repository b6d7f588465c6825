"""Random small graphs that are shaped like molecules, for tests and benchmarks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np
import torch

from gbpipes.core.errors import BadValueError, UnknownNameError, check_fits_memory, check_int
from gbpipes.packing.graph_set import GraphSet


class GeneratedGraphData(Mapping[str, GraphSet]):
    """Random graphs of one size with the features of OGB's molecules, as a `GraphSet` for each fold.

    A graph is a path through its nodes and random further links, each in both directions. It has int32
    categories in ``node_feat`` (9 columns) and ``edge_feat`` (3), and a float32 label ``y`` from 0 up to 2. The
    folds ``"train"``, ``"valid"`` and ``"test"`` get 80%, 10% and 10% of the graphs.

    Attributes:
        graphs: All of them.
        vocabularies: For both features, the number of categories in each column.

    >>> {fold: len(graphs) for fold, graphs in GeneratedGraphData(100, 24, 50).items()}
    {'train': 80, 'valid': 10, 'test': 10}
    """

    def __init__(self, total_num_graphs: int, nodes_per_graph: int, edges_per_graph: int, *, seed: int = 23) -> None:
        count = self.total_num_graphs = check_int("total_num_graphs", total_num_graphs, 1)
        nodes = self.nodes_per_graph = check_int("nodes_per_graph", nodes_per_graph, 1)
        self.edges_per_graph = check_int("edges_per_graph", edges_per_graph, 0)
        links, is_odd = divmod(self.edges_per_graph, 2)
        if is_odd or links < nodes - 1 or (links and nodes == 1):
            raise BadValueError(
                f"edges_per_graph counts both directions of links that include a path through {nodes} nodes, so it "
                f"must be {f'even and at least {2 * nodes - 2}' if nodes > 1 else 0}, but is {edges_per_graph}."
            )
        check_fits_memory(count * (40 * nodes + 120 * links), f"{count} such graphs", "Generate fewer or smaller ones.")
        self.vocabularies = {"node_feat": (119, 5, 12, 12, 10, 6, 6, 2, 2), "edge_feat": (5, 6, 2)}
        random = np.random.default_rng(check_int("seed", seed, 0))
        sources = random.integers(nodes, size=(count, links))
        steps = random.integers(1, max(nodes, 2), size=(count, links))
        sources[:, : nodes - 1], steps[:, : nodes - 1] = np.arange(nodes - 1, dtype=np.int64), 1
        ends = np.stack([sources, (sources + steps) % nodes])
        atoms = random.integers(self.vocabularies["node_feat"], size=(count * nodes, 9), dtype=np.int32)
        bonds = random.integers(self.vocabularies["edge_feat"], size=(count * links, 3), dtype=np.int32)
        self.graphs = GraphSet.from_arrays(
            np.full(count, nodes, np.int64),
            np.full(count, 2 * links, np.int64),
            np.stack([ends, ends[::-1]], -1).reshape(2, 2 * links * count),
            node_attributes={"node_feat": atoms},
            edge_attributes={"edge_feat": bonds.repeat(2, 0)},
            graph_attributes={"y": 2 * random.random(count, np.float32)},
        )

    def get_idx_split(self) -> dict[str, torch.Tensor]:
        """Each fold's indices in ``graphs``."""
        count = self.total_num_graphs
        return dict(zip(self, torch.arange(count, device="cpu").tensor_split([count * 8 // 10, count * 9 // 10])))

    def __getitem__(self, fold: str) -> GraphSet:
        indices = self.get_idx_split().get(fold)
        if indices is None:
            raise UnknownNameError(f"fold must be one of {[*self]}, but is {fold!r}.")
        return self.graphs[indices]

    def __iter__(self) -> Iterator[str]:
        return iter(("train", "valid", "test"))

    def __len__(self) -> int:
        return 3
