import pytest
import torch
import torch.distributed as dist

import gbpipes as gb
from tests.collective.job import LOOPBACK
from tests.gpu.support import assert_same_as_cpu
from tests.support import random_graph


@pytest.fixture
def job_of_one(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_of_a_sharded_graph_and_feature_reach_the_gpu(job_of_one, cuda, workers):
    whole, table = random_graph(), torch.arange(600.0).view(200, 3)

    def pipe(graph, feature):
        sampled = gb.ItemSampler(gb.ItemSet(40, "seeds"), 8, seed=0).sample_neighbor(graph, [2, 2])
        return sampled.fetch_feature(gb.BasicFeatureStore({("node", None, "x"): feature}), ["x"]).pad_to_fixed_size()

    sharded = pipe(gb.ShardedGraph.split(whole), gb.ShardedFeature.split(table, replicate=range(0, 200, 3)))
    assert_same_as_cpu(list(gb.DataLoader(sharded.copy_to("cuda"), workers)), list(pipe(whole, table)))
