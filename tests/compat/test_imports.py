"""Importing changes nothing, needs no extra, and gets along with the real GraphBolt."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import gbpipes

WITHOUT_EXTRAS = """
import os, sys, threading, warnings
import torch
from torch.utils.data import IterDataPipe

sys.modules.update(dict.fromkeys(["dgl", "torchdata", "torch_geometric", "scipy"]))  # importing these now fails

def state():
    threads = torch.get_num_threads(), threading.active_count()
    generator = torch.get_rng_state().tolist()
    return dict(os.environ), set(IterDataPipe.functions), warnings.formatwarning, threads, generator

before = state()
import gbpipes as gb
assert state() == before

layer = gb.SampledSubgraphImpl(gb.CSCFormatBase(torch.tensor([0, 1]), torch.tensor([0])), *[torch.tensor([4])] * 2)
batch = gb.MiniBatch(sampled_subgraphs=[layer])
assert "original_row_node_ids" in repr(batch)
assert batch.blocks[0].num_edges() == 1
for extra, call in [
    ("dgl", lambda: gb.from_dglgraph(None)),
    ("pyg", batch.to_pyg_data),
    ("pyg", lambda: gb.from_pyg(None)),
]:
    try:
        call()
    except ImportError as error:
        assert f"[{extra}]" in str(error), error
    else:
        raise AssertionError(extra)
"""

TOGETHER = """
import torch
{imports}

for gb in (gbpipes, dgl.graphbolt):
    graph = gb.fused_csc_sampling_graph(torch.tensor([0, 2, 3, 3]), torch.tensor([1, 2, 0]))
    pipe = gb.ItemSampler(gb.ItemSet(torch.tensor([0]), names="seeds"), 1).map(lambda batch: batch)
    pipe = pipe.sample_neighbor(graph, [-1]).copy_to("cpu")
    (batch,) = gb.DataLoader(pipe)
    assert type(batch) is gb.MiniBatch and batch.input_nodes.tolist() == [0, 1, 2]
"""


def run(python, program):
    environment = {**os.environ, "PYTHONPATH": str(Path(gbpipes.__file__).parents[1])}
    done = subprocess.run([python, "-c", program], env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr


def test_import_has_no_side_effects_and_missing_extras_are_named():
    run(sys.executable, WITHOUT_EXTRAS)


@pytest.mark.parametrize("imports", ["import gbpipes, dgl.graphbolt", "import dgl.graphbolt, gbpipes"])
def test_works_beside_graphbolt(imports):
    if not os.environ.get("GBPIPES_GB21"):
        pytest.skip("set GBPIPES_GB21 to a Python that has GraphBolt 2.1 and gbpipes' dependencies")
    run(os.environ["GBPIPES_GB21"], TOGETHER.format(imports=imports))
