"""Eager and compiled training agree, in the settings of PopTorch Geometric's node-classification tests."""

import shutil

import pytest
import torch
import torch.nn.functional as F

from gbpipes.testing import TrainingStepper, set_aggregation_dim_size
from tests.training.models import NAMES, pyg_model

STEPS = {"PNA": 1, "EdgeCNN": 1}
TOLERANCES = {"GraphSAGE": {"atol": 1e-3, "rtol": 1e-2}}


@pytest.fixture(scope="module")
def data():
    import torch_geometric as pyg

    pyg.seed_everything(0)
    transform = pyg.transforms.Compose([pyg.transforms.GCNNorm(), pyg.transforms.NormalizeFeatures()])
    graph = pyg.datasets.FakeDataset(num_channels=64, transform=transform)[0]
    return graph.x, graph.edge_index, graph.y, torch.randperm(graph.num_nodes)[: graph.num_nodes * 4 // 5]


class Classifier(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, edge_index, labels, rows):
        output = self.model(x, edge_index).log_softmax(1)
        return output, F.cross_entropy(output[rows], labels[rows])


def check(name, data, options):
    x, edge_index, labels, _ = data
    model = Classifier(pyg_model(name, (x.shape[1], 32, int(labels.max()) + 1), edge_index[1].bincount()))
    set_aggregation_dim_size(model, int(edge_index.max()) + 1)
    stepper = TrainingStepper(model, options=options, **TOLERANCES.get(name, {"atol": 1e-4, "rtol": 1e-5}))
    losses = stepper.run(STEPS.get(name, 40), data)
    assert len(losses) == 1 or losses[-1] < losses[0]


@pytest.mark.parametrize("name", NAMES)
def test_traced(name, data):
    check(name, data, {"backend": "aot_eager"})


@pytest.mark.skipif(not any(map(shutil.which, ("g++", "clang++", "cl"))), reason="Inductor needs a C++ compiler")
@pytest.mark.parametrize("name", [pytest.param(n, marks=() if n == "GCN" else pytest.mark.slow) for n in NAMES])
def test_through_inductor(name, data):
    check(name, data, None)


@pytest.mark.parametrize("compiled", [False, True])
def test_the_aggregation_size_holds(compiled):
    model = pyg_model("GCN", (3, 3, 3), torch.ones(1)).convs[0]
    set_aggregation_dim_size(model, 30)
    set_aggregation_dim_size(model, 25)
    call = torch.compile(model, backend="eager", fullgraph=True) if compiled else model
    assert call(torch.ones(20, 3), torch.randint(20, (2, 60))).shape == (25, 3)
    with pytest.raises(ValueError, match="message-passing layers"):
        set_aggregation_dim_size(torch.nn.Linear(1, 1), 5)
