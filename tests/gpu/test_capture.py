"""Captured steps against eager ones."""

import copy
import dataclasses

import pytest
import torch
import torch.nn.functional as F

import gbpipes as gb
from tests.gpu.support import INTERPRETING
from tests.support import random_graph

OPTIMIZERS = {
    "adam": lambda parameters: torch.optim.Adam(parameters, lr=0.05),
    "adamw": lambda parameters: torch.optim.AdamW(parameters, lr=0.05, weight_decay=0.1),
    "fused": lambda parameters: torch.optim.Adam(parameters, lr=0.05, fused=not INTERPRETING),  # not simulated
    "sgd": lambda parameters: torch.optim.SGD(parameters, lr=0.05, momentum=0.9),
}


class Trainer:
    def __init__(self, captured, optimizer="adam"):
        self.model = torch.nn.Linear(3, 2).to("cuda")
        with torch.no_grad():
            self.model.weight.copy_(torch.arange(6.0).view(2, 3).cuda() / 9)
            self.model.bias.zero_()
        self.optimizer, self.python_calls = OPTIMIZERS[optimizer](self.model.parameters()), 0
        self.step = gb.capture(self.plain_step, optimizers=[self.optimizer]) if captured else self.plain_step

    def plain_step(self, x, scale=1.0):
        self.python_calls += 1
        self.optimizer.zero_grad()
        loss = (self.model(x) - 1).square().mean() * scale
        loss.backward()
        self.optimizer.step()
        return loss.detach()


def inputs(*lengths):
    generator = torch.Generator().manual_seed(0)
    return [torch.rand(length, 3, generator=generator).cuda() for length in lengths]


def assert_close(actual, expected):
    torch.testing.assert_close(*([t.detach().cpu() for t in ts] for ts in (actual, expected)), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_training_with_a_scheduler_matches(cuda, optimizer):
    """Equal losses from the first step on show that the warm-up trains no extra step."""
    results = []
    for trainer in (Trainer(False, optimizer), Trainer(True, optimizer)):
        scheduler, losses = torch.optim.lr_scheduler.StepLR(trainer.optimizer, 7, 0.1), []
        for x in inputs(*[4] * 13):
            losses.append(trainer.step(x))
            scheduler.step()
        results.append([*losses, *trainer.model.parameters(), trainer.model.weight.grad])
    assert_close(*results)
    assert trainer.python_calls <= 9 and trainer.optimizer.param_groups[0]["lr"] == pytest.approx(0.005)


def test_a_graph_for_each_shape_and_plain_value(cuda):
    eager, captured = Trainer(False), Trainer(True)
    calls = list(zip(inputs(*[4, 6, 6] * 7), [1.0, 1.0, 2.0] * 7))
    assert_close(*([trainer.step(x, scale=scale) for x, scale in calls] for trainer in (captured, eager)))
    assert captured.python_calls == 1 + 3 * 4


def test_replays_do_not_synchronise(cuda):
    trainer, batches = Trainer(True), inputs(*[4] * 8)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(trainer.optimizer, 0.9)
    for i, x in enumerate(batches):
        cuda.set_sync_debug_mode("error" if i > 4 else "default")
        trainer.step(x)
        scheduler.step()
    assert trainer.python_calls == 5


def test_loading_an_optimizers_state_takes_effect(cuda):
    results = []
    for trainer in (Trainer(False), Trainer(True)):
        for i, x in enumerate(inputs(*[4] * 12)):
            trainer.step(x)
            if i == 1:
                state = copy.deepcopy(trainer.optimizer.state_dict())
            if i == 6:
                trainer.optimizer.load_state_dict(state)
        results.append(list(trainer.model.parameters()))
    assert_close(*results)


def test_a_checkpoint_of_a_captured_optimiser_trains_on_a_cpu(cuda):
    results = []
    for trainer in (Trainer(False), Trainer(True)):
        for x in inputs(*[4] * 5):
            trainer.step(x)
        saved = trainer.optimizer.state_dict()
        assert all(state["step"].is_cpu for state in saved["state"].values())
        saved = torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.cpu().clone(), saved)
        parameters = [parameter.detach().cpu().clone().requires_grad_() for parameter in trainer.model.parameters()]
        optimizer = torch.optim.Adam(parameters)
        optimizer.load_state_dict(saved)
        sum(parameter.sum() for parameter in parameters).backward()
        optimizer.step()
        trainer.step(x)  # saving has left the original as it was
        results.append([*parameters, *trainer.model.parameters()])
    assert_close(*results)
    assert trainer.python_calls <= 5


@pytest.mark.parametrize("listed", [True, False])
def test_gradients_add_up_over_calls(cuda, listed):
    results = []
    for captured in (False, True):
        trainer = Trainer(False, "sgd")

        def backward(x, model=trainer.model):
            model(x).square().mean().backward()

        backward = gb.capture(backward, optimizers=[trainer.optimizer] * listed) if captured else backward
        for i, x in enumerate(inputs(*[4] * 16)):
            backward(x)
            if i % 2:
                trainer.optimizer.step()
                trainer.optimizer.zero_grad()
        results.append(list(trainer.model.parameters()))
    assert_close(*results)


def test_an_update_with_gradients_from_outside(cuda):
    results = []
    for captured in (False, True):
        trainer = Trainer(False, "sgd")

        def update(optimizer=trainer.optimizer):
            optimizer.step()
            optimizer.zero_grad()

        update = gb.capture(update, optimizers=trainer.optimizer) if captured else update
        for x in inputs(*[4] * 9):
            trainer.model(x).square().mean().backward()
            update()
        results.append(list(trainer.model.parameters()))
    assert_close(*results)


def test_an_argument_on_the_host_may_be_passed_but_not_used(cuda):
    (x,), lengths = inputs(4), torch.tensor([2, 3])
    passed, used = gb.capture(lambda x, n: x * len(n)), gb.capture(lambda x, n: x * int(n[0]))
    assert_close([passed(x, lengths) for _ in range(5)], [x * 2] * 5)
    with pytest.raises(ValueError, match="on the host"):
        for _ in range(4):
            used(x, lengths)


def test_training_after_a_recording_in_inference_mode(cuda):
    eager, captured, batches = Trainer(False), Trainer(True), inputs(*[4] * 6)
    predict = gb.capture(lambda x: captured.model(x))
    with torch.inference_mode():
        assert_close(*([model(x) for x in batches] for model in (predict, eager.model)))
    assert_close(*([trainer.step(x) for x in batches] for trainer in (captured, eager)))


def test_an_argument_that_the_step_changes(cuda):
    step, totals = gb.capture(lambda total, x: total.add_(x)), [torch.zeros(2).cuda() for _ in range(2)]
    for i in range(10):
        step(totals[i % 2], torch.tensor(float(i)).cuda())
    assert [total.tolist() for total in totals] == [[20, 20], [25, 25]]


def test_what_a_replay_would_leave_out_is_refused(cuda):
    trainer, (x,) = Trainer(False), inputs(4)
    with pytest.raises(ValueError, match="optimizers="):
        gb.capture(trainer.step)(x)
    scheduler = torch.optim.lr_scheduler.StepLR(trainer.optimizer, 100)
    with pytest.raises(ValueError, match="scheduler.step"):
        gb.capture(lambda x: (trainer.step(x), scheduler.step()), optimizers=trainer.optimizer)(x)
    with pytest.raises(TypeError, match="Adagrad"):
        gb.capture(trainer.step, optimizers=torch.optim.Adagrad(trainer.model.parameters()))(x)
    with pytest.raises(TypeError, match="Pass its tensors"):
        gb.capture(lambda x, holder: x)(x, dataclasses.make_dataclass("Holder", ["x"])(x))


READS = torch.Tensor.item, bool, torch.Tensor.cpu, torch.Tensor.tolist, torch.nonzero, lambda x: torch.where(x > 0)


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("read", [*READS, lambda x: x[x > 0], lambda x: x.repeat_interleave(x.long() * 0 + 2)])
def test_a_step_that_reads_back_is_explained_before_cuda_rejects_it(cuda, read, inference):
    step, (x,) = gb.capture(lambda x: (read(x[0, :1]), x)[1]), inputs(4)
    with pytest.raises(RuntimeError, match="must not read values back"), torch.inference_mode(inference):
        for _ in range(4):
            step(x)
    assert F.dropout(x).shape == x.shape


@pytest.mark.parametrize("inference", [False, True])
def test_operations_that_only_resemble_read_backs_are_recorded(cuda, inference):
    def step(x):
        return torch.where(x > 0, x, 0).repeat_interleave(2, 0).to(torch.float64)

    captured, (x,) = gb.capture(step), inputs(4)
    with torch.inference_mode(inference):
        assert_close([captured(x) for _ in range(5)], [step(x)] * 5)


def test_another_failure_is_not_blamed_on_reading_back(simulator):
    step, (x,) = gb.capture(lambda x: simulator.wait("a stream's synchronize()")), inputs(4)
    with pytest.raises(RuntimeError, match="could not be recorded") as caught:
        for _ in range(4):
            step(x)
    assert ".item()" not in str(caught.value) and torch.rand_like(x).is_cuda


def test_a_distributed_model_runs_without_a_graph(cuda):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        model, calls, (x,) = torch.nn.Linear(3, 2).to("cuda"), [], inputs(4)
        with torch._C.DisableTorchFunction():  # so that it asks no real GPU about a simulated one's tensors
            wrapped = torch.nn.parallel.DistributedDataParallel(model)
        step, inner = (gb.capture(lambda x, own=own: (calls.append(own), own(x))[1]) for own in (wrapped, model))
        with torch.no_grad(), pytest.warns(gb.GBWarning, match="DistributedDataParallel") as caught:
            assert_close(*([own(x) for _ in range(6)] for own in (step, inner)))
    finally:
        torch.distributed.destroy_process_group()
    assert len(caught) == 1 and (calls.count(wrapped), calls.count(model)) == (6, 4)


def test_arguments_that_share_memory_in_some_calls(cuda):
    step, wholes = gb.capture(lambda a, b: a - 2 * b), [x.view(-1) for x in inputs(*[8] * 6)]
    calls = [(whole[:8], whole[8:16]) for whole in wholes]
    a, b = calls[-1]
    calls += [(b, a), (a.clone(), b), (a, wholes[-1][16:]), (a, wholes[0][8:16]), (wholes[0][:16:2], wholes[0][8:16])]
    calls += [(a, a)] * 5 + [(a, b)]
    assert_close([step(*pair) for pair in calls], [a - 2 * b for a, b in calls])


def test_a_step_may_convert_its_batch_for_pyg(cuda):
    pytest.importorskip("torch_geometric")
    pipe = gb.ItemSampler(gb.ItemSet(4, "seeds"), 4, seed=0).sample_neighbor(random_graph(60, 300), [3])
    (batch,) = pipe.pad_to_fixed_size(gb.FixedSizes([24, 8], [16])).copy_to("cuda")
    step = gb.capture(lambda batch: batch.to_pyg_data().edge_index)
    assert_close([step(batch) for _ in range(5)][-1:], [batch.to_pyg_data().edge_index])


def test_a_model_on_padded_batches(cuda):
    store = gb.BasicFeatureStore({("node", None, "x"): inputs(60)[0]})
    items = gb.ItemSet((torch.arange(26), torch.arange(26) % 2), names=("seeds", "labels"))
    pipe = gb.ItemSampler(items, 4, seed=0).copy_to("cuda").sample_neighbor(random_graph(60, 300).to("cuda"), [3])
    loader = gb.DataLoader(pipe.pad_to_fixed_size(gb.FixedSizes([24, 8], [16])).fetch_feature(store, ["x"]), 1)
    model = pytest.importorskip("torch_geometric.nn").SAGEConv(3, 2)
    models = [copy.deepcopy(model).to("cuda") for _ in range(2)]
    eager, captured = ((model, OPTIMIZERS["adam"](model.parameters())) for model in models)

    def step(batch, model, optimizer):
        loss = F.cross_entropy(model(*batch.sampled_subgraphs[0].to_pyg(batch.node_features["x"])), batch.labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    replayed = gb.capture(step, optimizers=captured[1])
    for batch in loader:
        assert_close([replayed(batch, *captured)], [step(batch, *eager)])
    assert_close(*(model.parameters() for model in models))
