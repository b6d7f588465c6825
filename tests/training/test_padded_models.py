"""Padding changes no output, loss, gradient or weight, and an epoch of padded batches compiles once."""

import pytest
import torch

import gbpipes as gb
from gbpipes.testing import TrainingStepper
from tests.padding.pipelines import WIDTH, pipeline
from tests.training.models import NAMES, Harness, TypedModel, pyg_model

FORMS = pytest.mark.parametrize("flat", [False, True], ids=["layers", "flat"])


def model_for(world, name="GraphSAGE", **options):
    model = TypedModel() if world.typed else pyg_model(name, (WIDTH, 8, 3), world.graph.csc_indptr.diff(), **options)
    for parameter in model.parameters():
        parameter.data += 0.05  # with biases of 0, padding rows would stay 0 and could do no harm
    return model


def exact_stepper(model, flat):
    """In float64, so that rounding cannot hide anything."""
    return TrainingStepper(Harness(model, flat).double(), 0.01, torch.optim.SGD, rtol=1e-9, atol=1e-12, compile=False)


def train_both(world, build, model, flat):
    stepper = exact_stepper(model, flat)
    for plain, padded in zip(world.fetched(build()), world.fetched(build()).pad_to_fixed_size(), strict=True):
        stepper.step(plain, padded)
    assert stepper.steps >= 3
    assert not torch.equal(*(next(side.parameters()).float() for side in (stepper.candidate, model)))


@FORMS
@pytest.mark.parametrize("name", NAMES)
def test_the_six_models(name, flat):
    world, build = pipeline()
    train_both(world, build, model_for(world, name), flat)


@pytest.mark.parametrize(("name", "options"), [("GCN", {"normalize": True}), ("GAT", {"add_self_loops": True})])
def test_the_flat_form_serves_layers_that_normalise_and_add_loops(name, options):
    world, build = pipeline()
    train_both(world, build, model_for(world, name, **options), flat=True)


@FORMS
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_typed_model(flat, shuffle):
    world, build = pipeline("typed", shuffle=shuffle)
    train_both(world, build, model_for(world), flat)


@pytest.mark.parametrize("typing", ["untyped", "typed"])
@pytest.mark.parametrize("task", ["negatives before", "negatives after"])
@pytest.mark.parametrize(("dialect", "flat"), [("final", False), ("final", True), ("old", False)])
def test_link_losses(typing, task, dialect, flat):
    world, build = pipeline(typing, task, dialect)
    train_both(world, build, model_for(world), flat)


def test_with_full_fanouts_the_flat_form_gives_the_whole_graphs_output():
    world, build = pipeline(fanouts=[-1, -1])
    model = model_for(world)
    whole = model(world.x[None], world.edges[None].T)
    for batch in world.fetched(build()).pad_to_fixed_size():
        flat, real = batch.to_flat(), batch.seeds_mask
        torch.testing.assert_close(model(flat.x, flat.edge_index)[flat.compacted_seeds][real], whole[batch.seeds[real]])


@pytest.mark.parametrize("name", NAMES)
def test_the_stepper_fails_when_padding_edges_point_at_a_real_node(name):
    world, build = pipeline()
    padded = next(iter(world.fetched(build()).pad_to_fixed_size()))
    flat = padded.to_flat()
    flat.edge_index[1, ~flat.edges_mask] = 0
    with pytest.raises(AssertionError, match=r"Step 1: the output\[None\] differs"):
        exact_stepper(model_for(world, name), flat=True).step(padded.unpad(), flat)


def count_compilations(model, batches):
    torch.compiler.reset()
    graphs = []
    compiled = torch.compile(
        model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True, dynamic=False
    )
    for batch in batches:
        torch.testing.assert_close(compiled(batch)[1], model(batch)[1])
    return len(graphs)


@pytest.mark.parametrize(
    ("typing", "task", "dialect", "form"),
    [
        ("untyped", "nodes", "final", "layers"),
        ("untyped", "nodes", "final", "flattened inside"),
        ("untyped", "negatives before", "final", "flat"),
        ("untyped", "negatives after", "old", "layers"),
        ("typed", "nodes", "final", "flat"),
        ("typed", "negatives before", "final", "layers"),
    ],
)
def test_two_epochs_with_short_batches_compile_once(typing, task, dialect, form):
    world, build = pipeline(typing, task, dialect, count=10, batch_size=4 if typing == "untyped" else 6, shuffle=True)
    loader = gb.DataLoader(world.fetched(build()).pad_to_fixed_size())
    batches = [batch.to_flat() if form == "flat" else batch for _ in range(2) for batch in loader]
    assert count_compilations(Harness(model_for(world), form != "layers"), batches) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("typing", "task"), [("untyped", "nodes"), ("typed", "negatives before")])
@FORMS
def test_padded_batches_through_inductor_train_as_unpadded_ones_do_eagerly(typing, task, flat):
    world, build = pipeline(typing, task)
    stepper = TrainingStepper(Harness(model_for(world), flat), 0.01, torch.optim.SGD, rtol=1e-4, atol=1e-5)
    for batch in world.fetched(build()).pad_to_fixed_size():
        stepper.step(batch.unpad(), batch)
    assert stepper.steps >= 3


def test_without_padding_every_batch_compiles():
    world, build = pipeline(count=6, batch_size=4)
    assert count_compilations(Harness(model_for(world), flat=False), world.fetched(build())) == 2
