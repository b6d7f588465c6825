"""A training epoch on the CPU: eager on unpadded batches, against compiled on padded ones."""

import time

import graphs
import torch
import torch.nn.functional as F
from cases import CASES
from run import common_arguments, inputs_of

import gbpipes as gb

WIDTH, CLASSES = 128, 47


class MeanSage(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(
            [torch.nn.Linear(2 * graphs.FEATURES, WIDTH), torch.nn.Linear(2 * WIDTH, CLASSES)]
        )

    def forward(self, batch):
        x = batch.node_features["x"]
        for i, (linear, layer) in enumerate(zip(self.layers, batch.sampled_subgraphs)):
            (rows, columns), (sources, targets), _ = layer.to_pyg(x.relu() if i else x)
            total = torch.zeros_like(columns).index_add_(0, targets, rows.index_select(0, sources))
            x = linear(torch.cat([columns, total / layer.sampled_csc.indptr.diff().clamp(min=1)[:, None]], 1))
        return F.cross_entropy(x, batch.labels)


def main():
    args = common_arguments(__doc__).parse_args()
    arrays = {name: torch.from_numpy(array) for name, array in graphs.load(*inputs_of(CASES["fetch"], args)).items()}
    graph = gb.fused_csc_sampling_graph(arrays["indptr"], arrays["indices"])
    store = gb.BasicFeatureStore({("node", None, "x"): arrays["features"]})
    seeds = torch.arange(graph.num_nodes // 50)
    items = gb.ItemSet((seeds, seeds % CLASSES), names=("seeds", "labels"))
    print(f"Two-layer GraphSAGE of width {WIDTH}; {len(seeds):,} seeds in batches of 1,024; fanouts 10, 10\n")
    print("| Mode | First epoch, s | Later epochs, s |\n|---|---|---|")
    for mode in ("eager, unpadded", "eager, padded", "compiled, padded"):
        pipe = (
            gb.ItemSampler(items, 1024, shuffle=True, seed=0)
            .sample_neighbor(graph, [10, 10])
            .fetch_feature(store, ["x"])
        )
        loader = gb.DataLoader(pipe if "unpadded" in mode else pipe.pad_to_fixed_size())
        model = MeanSage()
        optimizer = torch.optim.Adam(model.parameters())
        if "compiled" in mode:
            model = torch.compile(model, fullgraph=True, dynamic=False, backend="eager" if args.tiny else "inductor")
        seconds = []
        for _ in range(3):
            start = time.perf_counter()
            for batch in loader:
                optimizer.zero_grad()
                model(batch).backward()
                optimizer.step()
            seconds.append(time.perf_counter() - start)
        print(f"| {mode} | {seconds[0]:.1f} | {min(seconds[1:]):.2f} |", flush=True)


if __name__ == "__main__":
    main()
