"""Each shortcut gives the bits of the general path that it stands in for."""

import pytest
import torch

import gbpipes as gb
from gbpipes.kernels.cpu import hops, pick, relabel
from tests.support import assert_same, random_graph


def epoch(graph, fanouts, name):
    seeds = torch.cat([torch.arange(200), torch.tensor([3, 3, 199])])
    return list(gb.ItemSampler(gb.ItemSet(seeds, names=name), 150, seed=1).sample_neighbor(graph, fanouts))


@pytest.mark.parametrize("name", ["seeds", "seed_nodes"])
@pytest.mark.parametrize("fanouts", [[1], [3, 10], [32, 2], [2, 2, 2]])
def test_fused_vectorised_and_direct_kernels_match_the_general_ones(monkeypatch, fanouts, name):
    graph = random_graph(200, 6000)
    expected = epoch(graph, fanouts, name)
    unfused, scalar, hashed = (hops, "_MOST_ROWS"), (pick, "FEW"), (relabel, "MOST_DIRECT")
    for limits in ([unfused], [unfused, scalar], [unfused, hashed], [hashed]):
        with monkeypatch.context() as patch:
            for module, limit in limits:
                patch.setattr(module, limit, 0)
            assert_same(epoch(graph, fanouts, name), expected)


def test_the_relabelling_table_starts_again_before_its_stamps_wrap():
    graph = random_graph(200, 6000)
    expected = epoch(graph, [3, 3], "seeds")
    table, _ = relabel.direct_table(200, 0)
    table[:] = 2**32 - 20
    relabel.idle_tables.append((table, 2**32 - 10))
    assert_same(epoch(graph, [3, 3], "seeds"), expected)
