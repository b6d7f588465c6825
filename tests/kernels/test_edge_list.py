"""Offsets from a sorted list of edges."""

import pytest
import torch

from gbpipes.kernels.cpu import edge_list


@pytest.mark.parametrize("threads", [1, 4])
def test_offsets_are_given_for_sorted_edges_in_range_alone(threads, monkeypatch):
    monkeypatch.setattr(edge_list, "_EDGES_PER_THREAD", 2)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    for count in [0, 1, 5000, *[12] * 200]:
        nodes = torch.randint(9, (count,)).sort().values
        if count and torch.rand(()) < 0.7:
            nodes[torch.randint(count, ())] = torch.randint(-1, 10, ())
        found = edge_list.offsets_if_sorted(nodes, 9)
        if (nodes.diff() >= 0).all() and ((nodes >= 0) & (nodes < 9)).all():
            assert found.tolist() == torch.searchsorted(nodes, torch.arange(10)).tolist()
        else:
            assert found is None
