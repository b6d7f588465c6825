"""A GIN gives the same results on packs as on PyG's unpadded batches."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounter, CompileCounterWithBackend

import gbpipes as gb
from tests.packing.small_graphs import as_set, random_graphs, real_ids

geometric = pytest.importorskip("torch_geometric")


class Gin(torch.nn.Module):
    def __init__(self, features, width, classes, layers=3):
        super().__init__()
        self.convs, self.norms = torch.nn.ModuleList(), torch.nn.ModuleList()
        for inputs in [features] + [width] * (layers - 1):
            mlp = torch.nn.Sequential(torch.nn.Linear(inputs, width), torch.nn.ReLU(), torch.nn.Linear(width, width))
            self.convs.append(geometric.nn.GINConv(mlp, train_eps=True))
            self.norms.append(gb.MaskedBatchNorm(width))
        self.head = torch.nn.Linear(width, classes)

    def forward(self, batch):
        x, mask = batch.x, getattr(batch, "nodes_mask", None)
        for conv, norm in zip(self.convs, self.norms):
            x = conv(x, batch.edge_index)
            x = (torch.nn.BatchNorm1d.forward(norm, x) if mask is None else norm(x, mask)).relu()
        return self.head(geometric.nn.global_add_pool(x, batch.batch, batch.y.shape[0]))


def as_data(graphs):
    return [geometric.data.Data(**{name: value[None] for name, value in graph.items()}) for graph in graphs]


def results(model, batch):
    model = copy.deepcopy(model).double()
    batch = copy.copy(batch)
    batch.x = batch.x.double()
    out = model(batch)
    real = batch.graphs_mask if hasattr(batch, "graphs_mask") else slice(None)
    F.cross_entropy(out[real], batch.y[real]).backward()
    return out[real], [parameter.grad for parameter in model.parameters()]


OPTIONS = gb.FixedSizeOptions(41, 64, 9)
PIPES = {
    "padded": lambda graphs, seed: gb.ItemSampler(graphs, 7, shuffle=True, seed=seed).pad_to_fixed_size(),
    "streamed": lambda graphs, seed: gb.ItemSampler(graphs, 5, shuffle=True, seed=seed).pack(OPTIONS),
    "planned": lambda graphs, seed: gb.PackedSampler(graphs, OPTIONS, shuffle=True, seed=seed),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("pipe", PIPES)
def test_outputs_and_gradients_equal_those_from_pygs_batches(pipe, seed):
    graphs = [graph for graph in random_graphs(45, seed) if len(graph["x"][None]) > 1]
    data = as_data(graphs)
    torch.manual_seed(seed)
    model = Gin(3, 8, 3)
    for batch in PIPES[pipe](as_set(graphs), seed):
        plain = geometric.data.Batch.from_data_list([data[number] for number in real_ids(batch)])
        torch.testing.assert_close(results(model, batch), results(model, plain), rtol=1e-7, atol=1e-9)


def test_the_fixed_size_loader_changes_no_output_or_gradient():
    from gbpipes import pyg

    data = as_data([graph for graph in random_graphs(30) if len(graph["x"][None]) > 1])
    model = Gin(3, 8, 3)
    for batch, plain in zip(pyg.FixedSizeDataLoader(data, 8), geometric.loader.DataLoader(data, 7), strict=True):
        torch.testing.assert_close(results(model, batch), results(model, plain), rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("pipe", PIPES)
def test_one_compilation_serves_every_batch_of_two_epochs(pipe):
    graphs = as_set(random_graphs(31), name=[f"graph {i}" for i in range(31)])

    def pooled(batch):
        sums = batch.x.index_add(0, batch.edge_index[1], batch.x[batch.edge_index[0]])
        return sums.new_zeros(batch.num_graphs, 3).index_add(0, batch.batch, sums) * batch.graphs_mask[:, None]

    torch._dynamo.reset()
    counter = CompileCounter()
    compiled, batches = torch.compile(pooled, backend=counter, fullgraph=True, dynamic=False), PIPES[pipe](graphs, 0)
    for batch in [*batches, *batches]:
        assert torch.equal(compiled(batch), pooled(batch))
    assert counter.frame_count == 1


def accuracy(model, forward, train, test, epochs):
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    model.train()
    for _ in range(epochs):
        for batch in train:
            optimizer.zero_grad()
            F.cross_entropy(forward(batch), batch.y).backward()
            optimizer.step()
        schedule.step()
    model.eval()
    with torch.no_grad():
        hits = torch.cat([(model(batch).argmax(1) == batch.y)[batch.y >= 0] for batch in test])
    return 100 * hits.double().mean().item()


@pytest.mark.slow
def test_a_compiled_gin_learns_packed_nci1_as_well_as_on_pygs_loader(data_dir):
    whole = gb.read_tu(data_dir / "NCI1").batch()
    whole.x = F.one_hot(whole.node_label - 1).float()
    data = [geometric.data.Data(one.x, one.edge_index, y=one.y) for one in whole.unbatch()]
    graphs = gb.GraphSet.from_pyg(data)
    options = gb.FixedSizeOptions.suggest(graphs, 64)
    torch._dynamo.reset()
    counter, model = CompileCounterWithBackend("inductor"), Gin(37, 32, 2)
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=False)
    ours, theirs = [], []
    for seed in range(3):
        torch.manual_seed(seed)
        test, train = torch.randperm(len(data)).tensor_split([len(data) // 5])
        reference = Gin(37, 32, 2)
        model.load_state_dict(reference.state_dict())
        packs = (
            gb.PackedSampler(graphs[train], options, shuffle=True, seed=seed),
            gb.PackedSampler(graphs[test], options),
        )
        ours.append(accuracy(model, compiled, *packs, epochs=25))
        loaders = [geometric.loader.DataLoader([data[i] for i in part], 64, part is train) for part in (train, test)]
        theirs.append(accuracy(reference, reference, *loaders, epochs=25))
    print(f"Test accuracy on packs: {ours}; on PyG's loader: {theirs}; compilations: {counter.frame_count}")
    assert counter.frame_count == 1
    assert sum(theirs) / 3 > 70
    assert abs(sum(ours) - sum(theirs)) / 3 <= 2
