"""Loaders and batches under the real PyTorch Lightning."""

import dataclasses
import json
import signal
import warnings

import pytest
import torch
from torch.utils.data import DistributedSampler

import gbpipes as gb

lightning = pytest.importorskip("lightning.pytorch")
pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:.*(GPU|resum|Checkpoint dir|workers|LeafSpec)")

SIZES = gb.FixedSizeOptions(12, None, 4)
ATOMS = [3, 5, 3, 6, 4, 3, 5, 3, 4]


def molecules():
    return gb.GraphSet.from_arrays(ATOMS, x=torch.ones(sum(ATOMS), 1))


def pyg_graphs():
    data = pytest.importorskip("torch_geometric.data")
    loop = torch.zeros(2, 2, dtype=torch.int64)
    return [data.Data(torch.ones(n, 1), loop, y=torch.tensor([i + 1])) for i, n in enumerate(ATOMS)]


def items(count=6):
    return gb.ItemSampler(gb.ItemSet(count, "seeds"), 2, shuffle=True, seed=0)


def sampled(count=6):
    graph = gb.from_edges(torch.randint(8, (2, 60), generator=torch.Generator().manual_seed(0)))
    store = gb.BasicFeatureStore({("node", None, "x"): gb.TorchBasedFeature(torch.ones(8, 2))})
    return items(count).sample_neighbor(graph, [2]).fetch_feature(store, ["x"])


def pyg_loader(name, batch_size, **options):
    from gbpipes import pyg

    return getattr(pyg, name)(pyg_graphs(), batch_size=batch_size, shuffle="sampler" not in options, **options)


def neighbor_loader(name="NeighborLoader", **options):
    data = pytest.importorskip("torch_geometric.data")
    from gbpipes import pyg

    edge_index = torch.randint(8, (2, 60), generator=torch.Generator().manual_seed(0))
    inputs = torch.arange(8) if name == "NeighborLoader" else edge_index[:, :5]
    options = {"num_neighbors": [2], "batch_size": 3, "shuffle": True, "seed": 0, **options}
    graph = data.Data(torch.ones(8, 1), edge_index, y=torch.arange(1, 9))
    return getattr(pyg, name)(graph, options.pop("num_neighbors"), inputs, **options)


def stream_packs():
    strategy = gb.FixedSizeStrategy.StreamPack
    options = gb.FixedSizeOptions(14, 12, 4)
    return pyg_loader("FixedSizeDataLoader", 4, fixed_size_options=options, fixed_size_strategy=strategy)


def generated():
    nodes, edges = torch.ones(sum(ATOMS), 1), torch.ones(0, 1)
    arrays = {"node_feat": nodes, "edge_feat": edges, "y": torch.arange(9.0)}
    graphs = gb.GraphSet.from_arrays(ATOMS, [0] * 9, torch.zeros(2, 0, dtype=torch.int64), **arrays)
    return gb.PackedBatchGenerator(1, 3, 12, 4, graphs, seed=0)


LOADERS = {
    "padded": lambda: gb.DataLoader(sampled().pad_to_fixed_size(), 2),
    "planned packs": lambda: gb.PackedSampler(molecules(), SIZES, shuffle=True, seed=0),
    "no length": lambda: gb.DataLoader(gb.ItemSampler(molecules(), 2, shuffle=True, seed=0).pack(SIZES)),
    "generator": generated,
    "two loaders": lambda: [items(6), items(4)],
    "pyg": lambda: pyg_loader("DataLoader", 3),
    "pyg without length": stream_packs,
    "pyg neighbours": lambda: neighbor_loader(sizes="auto"),
    "pyg links": lambda: neighbor_loader("LinkNeighborLoader", neg_sampling="binary"),
}


def contents(batch):
    if isinstance(batch, list):
        return [*map(contents, batch)]
    if isinstance(batch, tuple):
        return batch[1][0].tolist()
    if isinstance(batch, gb.MiniBatch):
        return (batch.seeds if batch.input_nodes is None else batch.input_nodes).tolist()
    return (batch.graph_ids if isinstance(batch, gb.GraphBatch) else batch.y).tolist()


class Module(lightning.LightningModule):
    def __init__(self, look=contents):
        super().__init__()
        self.weight, self.look, self.seen = torch.nn.Parameter(torch.ones(())), look, []

    def training_step(self, batch, _):
        self.seen.append(self.look(batch))
        return self.weight * 1

    def predict_step(self, batch, _):
        return self.look(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Validating(Module):
    def validation_step(self, batch, _):
        if not self.trainer.sanity_checking:
            self.seen.append(("validation", self.look(batch)))


class SaveEverywhere(lightning.Callback):
    """Saves wherever `ModelCheckpoint` can, and notes how many batches had been seen."""

    def __init__(self, folder):
        self.folder, self.saved = folder, {}

    def save(self, trainer, module, *_):
        if not trainer.sanity_checking:
            path = self.folder / f"{len(self.saved)}.ckpt"
            trainer.save_checkpoint(path)
            self.saved[path] = len(module.seen)

    on_train_batch_end = on_train_epoch_end = on_validation_end = save


def trainer_of(**options):
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_checkpointing", "enable_model_summary"], False)
    return lightning.Trainer(**{"accelerator": "cpu", "max_epochs": 3, **quiet, **options})


def fit(*loaders, resume=None, module=None, **options):
    module = module or (Validating() if len(loaders) > 1 else Module())
    trainer_of(**options).fit(module, *loaders, ckpt_path=resume)
    return module.seen


def check_resumes(folder, run, edit=None):
    saver = SaveEverywhere(folder)
    whole = run(callbacks=[saver])
    for path, count in saver.saved.items():
        if edit:
            torch.save(edit(torch.load(path)), path)
        assert run(resume=path) == whole[count:], path.name


@pytest.mark.parametrize("name", ["padded", "planned packs", "no length", "pyg links"])
def test_epochs_are_those_of_a_plain_loop(name):
    plain = LOADERS[name]()
    assert fit(LOADERS[name]()) == [contents(batch) for _ in range(3) for batch in plain]


def test_a_pyg_loader_shuffles_afresh_in_each_epoch_by_torchs_seed():
    epochs = torch.tensor(fit(LOADERS["pyg"]())).view(3, 9).tolist()
    assert all(sorted(epoch) == [*range(1, 10)] for epoch in epochs) and len({*map(tuple, epochs)}) == 3
    torch.manual_seed(1)
    assert torch.tensor(fit(LOADERS["pyg"]())).view(3, 9).tolist() != epochs


@pytest.mark.parametrize("name", LOADERS)
def test_every_checkpoint_resumes_exactly(tmp_path, name):
    check_resumes(tmp_path, lambda **options: fit(LOADERS[name](), **options))


@pytest.mark.parametrize("name", ["padded", "no length", "pyg neighbours"])
def test_a_checkpoint_without_loader_state_resumes_exactly(tmp_path, name):
    def without_state(checkpoint):
        del checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"]
        return checkpoint

    check_resumes(tmp_path, lambda **options: fit(LOADERS[name](), max_epochs=2, **options), without_state)


@pytest.mark.parametrize("name", ["planned packs", "no length", "pyg"])
@pytest.mark.parametrize(
    "settings",
    [{"max_steps": 7, "max_epochs": -1}, {"limit_train_batches": 2}, {"reload_dataloaders_every_n_epochs": 1}],
    ids=lambda settings: next(iter(settings)),
)
def test_resuming_with_trainer_settings(tmp_path, name, settings):
    check_resumes(tmp_path, lambda **options: fit(LOADERS[name](), **settings, **options))


@pytest.mark.parametrize(("name", "interval"), [("planned packs", 1.0), ("no length", 1.0), ("no length", 2)])
def test_resuming_beside_a_validation_loader(tmp_path, name, interval):
    def run(**options):
        return fit(LOADERS[name](), items(4), max_epochs=2, val_check_interval=interval, **options)

    saver = SaveEverywhere(tmp_path)
    whole, plain = run(callbacks=[saver]), items(4)
    validated = [entry[1] for entry in whole if isinstance(entry, tuple)]
    assert interval != 1.0 or validated == [contents(batch) for _ in range(2) for batch in plain]
    for path, count in saver.saved.items():  # Lightning may itself repeat or leave out a validation
        trained = [[entry for entry in seen if isinstance(entry, list)] for seen in (run(resume=path), whole[count:])]
        assert trained[0] == trained[1], path.name


@pytest.mark.parametrize("name", ["padded", "no length", "pyg"])
def test_a_run_stopped_by_max_steps_goes_on(tmp_path, name):
    trainer = trainer_of(max_steps=2)
    trainer.fit(Module(), LOADERS[name]())
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    options = {"max_steps": 8, "max_epochs": -1}
    assert fit(LOADERS[name](), resume=tmp_path / "last.ckpt", **options) == fit(LOADERS[name](), **options)[2:]


def test_a_pipe_that_a_step_iterates_counts_its_own_epochs():
    inner, plain = items(), items()
    seen = fit(items(), module=Module(lambda _: [*map(contents, inner)]), max_epochs=1)
    assert seen == [[*map(contents, plain)] for _ in range(3)]


BATCHES = {
    "minibatch": (lambda: sampled(5), lambda batch: batch.node_features["x"]),
    "padded": (lambda: sampled(5).pad_to_fixed_size(), lambda batch: batch.node_features["x"]),
    "flat": (lambda: sampled(5).pad_to_fixed_size().map(gb.MiniBatch.to_flat), lambda batch: batch.x),
    "own attribute": (lambda: items(5).map(lambda b: setattr(b, "w", torch.ones(7)) or b), lambda batch: batch.w),
    "graphs": (lambda: gb.ItemSampler(molecules()[:5], 2), lambda batch: batch.x),
    "packs": (lambda: gb.ItemSampler(molecules()[:5], 2).pad_to_fixed_size(SIZES), lambda batch: batch.x),
}


@pytest.mark.parametrize("name", BATCHES)
def test_batches_change_precision_move_and_weigh_a_logged_mean(name):
    build, floats = BATCHES[name]
    pipe = build()

    class Logging(Module):
        def training_step(self, batch, number):
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                self.log("number", float(number), on_step=False, on_epoch=True)
            self.seen.append((floats(batch).dtype, batch.batch_size))
            assert floats(self.transfer_batch_to_device(batch, torch.device("meta"), 0)).is_meta
            return self.weight * 1

    trainer, module = trainer_of(max_epochs=1, precision="64-true"), Logging()
    trainer.fit(module, pipe)
    assert module.seen == [(torch.float64, size) for size in (2, 2, 1)]
    assert trainer.callback_metrics["number"].item() == pytest.approx((2 * 0 + 2 * 1 + 1 * 2) / 5)


def test_other_code_sees_the_same_dataclasses():
    assert not dataclasses.is_dataclass(molecules().batch([0]))
    assert [field.name for field in dataclasses.fields(gb.MiniBatch())][:2] == ["labels", "seeds"]


@pytest.mark.parametrize("in_hook", [False, True])
def test_predict_rebuilds_the_pyg_loaders_with_all_their_options(in_hook):
    def look(batch):
        return batch.y.tolist(), sorted(batch.keys())

    for build in (
        lambda: pyg_loader("DataLoader", 3, exclude_keys=["x"], sampler=range(9)),
        lambda: pyg_loader("FixedSizeDataLoader", 3, add_pad_masks=False, device_iterations=2, sampler=range(9)),
        lambda: neighbor_loader(shuffle=False, disjoint=True, sizes="auto"),
        lambda: neighbor_loader("LinkNeighborLoader", shuffle=False, neg_sampling="triplet", exclude_seed_edges=True),
    ):
        module = Module(look)
        module.predict_dataloader = build
        assert trainer_of().predict(module, None if in_hook else build()) == [*map(look, build())]


def test_pygs_data_module_takes_our_sampler():
    loader = neighbor_loader(num_neighbors=[-1], shuffle=False)
    from torch_geometric.data.lightning import LightningNodeData

    inputs = {"input_train_nodes": torch.arange(8), "input_pred_nodes": torch.arange(8)}
    module = LightningNodeData(loader.data, **inputs, node_sampler=loader.node_sampler, batch_size=3)
    assert trainer_of().predict(Module(), datamodule=module) == [*map(contents, loader)]


def train_as_rank(rank, folder):
    signal.alarm(120)  # ranks that wait for each other would do so for minutes
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)

    class Started(pytest.importorskip("lightning.fabric.plugins.environments").LightningEnvironment):
        creates_processes_externally = True
        local_rank = global_rank = lambda self: rank
        world_size = lambda self: 2  # noqa: E731

    def run(loader, **options):
        strategy = lightning.strategies.DDPStrategy(cluster_environment=Started())
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            seen = fit(loader, strategy=strategy, devices=2, **{"max_epochs": 1, **options})
        return seen, any("same items" in str(warning.message) for warning in caught)

    def packs():
        return gb.DistributedItemSampler(molecules(), 1, shuffle=True, seed=0).pack(SIZES, even_steps=True)

    results = {
        "whole": run(items()),
        "not dealt by Lightning": run(LOADERS["pyg"](), use_distributed_sampler=False),
        "dealt": run(gb.DistributedItemSampler(gb.ItemSet(8, "seeds"), 2, shuffle=True)),
        "split by hand": run(gb.ItemSampler(gb.ItemSet(torch.arange(rank, 8, 2), "seeds"), 2)),
        "pyg": run(pyg_loader("DataLoader", 3, sampler=range(8))),
        "fixed": run(pyg_loader("FixedSizeDataLoader", 3, sampler=range(8))),
        "own sampler": run(pyg_loader("FixedSizeDataLoader", 3, sampler=DistributedSampler(range(8)))),
        "neighbours": run(neighbor_loader(num_neighbors=[0])),
        "neighbours, dealt": run(neighbor_loader(num_neighbors=[0], batch_size=2, distributed=True)),
        "neighbours, whole": run(neighbor_loader(), use_distributed_sampler=False),
    }
    for build in (packs, neighbor_loader):
        saver = SaveEverywhere(folder / build.__name__)
        whole = run(build(), max_epochs=2, callbacks=[saver])[0]
        for path, count in saver.saved.items():
            assert run(build(), max_epochs=2, resume=path)[0] == whole[count:]
    (folder / f"{rank}.json").write_text(json.dumps(results))


def test_two_ranks_share_no_item_without_a_warning(tmp_path):
    pyg_graphs()
    torch.multiprocessing.start_processes(train_as_rank, (tmp_path,), 2, start_method="fork")
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    for name, (seen, warned) in first.items():
        assert warned == (name in ("whole", "not dealt by Lightning", "neighbours, whole")), name
        if not warned:
            both = torch.cat([torch.tensor(batch) for batch in seen + second[name][0]]).tolist()
            assert len(set(both) - {0}) == len([item for item in both if item]) >= 7, name
