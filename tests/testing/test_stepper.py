"""The stepper passes what agrees, and names the first step and tensor that do not."""

import copy

import pytest
import torch

import gbpipes as gb
from gbpipes.testing import TrainingStepper
from tests.padding.pipelines import WIDTH, pipeline

TRACED = {"backend": "aot_eager"}
X = torch.arange(12.0).view(4, 3) / 10
PADDED = torch.cat([X, torch.zeros(2, 3)])


class Regression(torch.nn.Module):
    def __init__(self, between=None):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.between = torch.nn.Linear(3, 2), between or torch.nn.Identity()

    def forward(self, x):
        output = self.between(self.linear(x))
        return {"rows": output}, output[:4].square().mean()


def eager(model, **options):
    return TrainingStepper(model, compile=False, **options)


@pytest.mark.parametrize("capture", [False, True])
def test_both_copies_train_as_the_model_would_alone(capture):
    model = Regression().eval()
    before, stepper = copy.deepcopy(model.state_dict()), eager(model, lr=0.1, capture=capture)
    losses = stepper.run(4, X, PADDED)
    stepper.run_inference(X, PADDED)
    torch.testing.assert_close(model.state_dict(), before)
    optimizer, expected = torch.optim.Adam(model.parameters(), lr=0.1), []
    for _ in range(4):
        optimizer.zero_grad()
        loss = model(X)[1]
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    assert losses == expected and stepper.candidate.training and not model.training
    torch.testing.assert_close(stepper.candidate.state_dict(), model.state_dict())


def test_the_step_and_the_tensor_are_named():
    stepper = eager(Regression())
    stepper.run(2, X)
    with pytest.raises(AssertionError, match=r"Step 3: the output\['rows'\] differs(.|\n)*Greatest absolute"):
        stepper.step(X, X + 0.01)

    stepper = eager(Regression())
    stepper.candidate.linear.bias.register_hook(lambda gradient: 2 * gradient)  # Adam would hide this
    with pytest.raises(AssertionError, match="Step 1: the gradient of linear.bias differs"):
        stepper.step(X)

    rates = iter([0.1, 0.2])
    with pytest.raises(AssertionError, match="Step 1: the parameter linear.weight differs"):
        eager(Regression(), optimizer=lambda parameters, lr: torch.optim.SGD(parameters, next(rates))).step(X)

    stepper = eager(Regression(torch.nn.BatchNorm1d(2)))
    stepper.candidate.between.momentum = 0.5
    with pytest.raises(AssertionError, match="Step 1: the buffer between.running_mean differs"):
        stepper.step(X)
    with pytest.raises(AssertionError, match="Inference: the output"):
        stepper.run_inference(X)


def test_plain_batch_norm_is_caught_counting_padding():
    with pytest.raises(AssertionError, match="Step 1: the output"):
        eager(Regression(torch.nn.BatchNorm1d(2))).step(X, PADDED)


def test_tolerances_and_values_that_are_not_finite():
    eager(Regression(), rtol=0.1, atol=0.1).step(X, X + 0.01)
    with pytest.raises(AssertionError, match="not finite in the reference"):
        eager(Regression()).step(X / 0)
    with pytest.raises(AssertionError, match="differs"):
        eager(Regression(), enable_fp_exception=False).step(X * float("nan"))
    eager(Regression(), equal_nan=True).step(X * float("nan"))


def test_both_copies_draw_the_same_dropout_and_get_their_own_inputs():
    class InPlace(Regression):
        def forward(self, x):
            return super().forward(x.add_(1))

    x = X.clone()
    losses = eager(InPlace(torch.nn.Dropout()), lr=0).run(5, x)
    assert len(set(losses)) > 1 and torch.equal(x, X)


def test_the_candidate_is_compiled_and_steppers_do_not_share_a_limit():
    def doubling(graph, _):
        return lambda *inputs: [2 * value for value in graph(*inputs)]

    for rows in range(4, 14):
        with pytest.raises(AssertionError, match="Step 1: the output"):
            TrainingStepper(Regression(), options={"backend": doubling}).step(torch.ones(rows, 3))


def test_benchmarking_keeps_the_copies_in_step():
    stepper = eager(Regression())
    times = stepper.benchmark(3, X, PADDED)
    assert times.keys() == {"reference_time", "candidate_time"} and min(times.values()) > 0 and stepper.steps == 4
    stepper.step(X)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: eager(lambda x: x), TypeError, "torch.nn.Module"),
        (lambda: eager(torch.nn.LazyLinear(2)), ValueError, "lazy"),
        (lambda: eager(Regression(), rtol=0.1), ValueError, "both rtol and atol"),
        (lambda: eager(Regression(), options=TRACED), ValueError, "compile=True"),
        (lambda: eager(torch.nn.Linear(3, 2)).step(X), TypeError, r"\(output, loss\)"),
        (lambda: eager(Regression()).run(0, X), ValueError, "num_steps"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call()


class DenseGCN(torch.nn.Module):
    """Two layers of adjacency × (features × weight) + bias, as in PaddlePaddle's static-graph test."""

    def __init__(self, sizes=(50, 32, 10)):
        super().__init__()
        torch.manual_seed(90)
        shapes = [sizes[:2], sizes[1:]]
        self.weights = torch.nn.ParameterList(torch.nn.init.xavier_uniform_(torch.empty(shape)) for shape in shapes)
        self.biases = torch.nn.ParameterList(torch.zeros(shape[1]) for shape in shapes)

    def forward(self, x, outer, inner, labels):
        x = (outer @ (x @ self.weights[0]) + self.biases[0]).relu()
        x = (inner @ (x @ self.weights[1]) + self.biases[1]).flatten(0, -2)
        return x, gb.masked_cross_entropy(x, labels.flatten(), reduction="sum")


@pytest.mark.parametrize("options", [TRACED, pytest.param(None, marks=pytest.mark.slow)], ids=["traced", "inductor"])
def test_a_dense_gcn_is_the_same_static_eager_and_reseeded(options):
    ones = torch.ones(1, 100, 100)
    batch = torch.ones(1, 100, 50), ones, ones, torch.ones(100, 1, dtype=torch.int64)
    static, again = TrainingStepper(DenseGCN(), options=options, rtol=1e-5, atol=0.1), eager(DenseGCN())
    before = DenseGCN()(*batch)[1].item()
    loss = torch.compile(DenseGCN(), fullgraph=True, dynamic=False, **options or {})(*batch)[1].item()
    assert loss == (before if options else pytest.approx(before, rel=1e-5))  # Inductor may reorder sums
    assert static.step(batch) == again.step(batch) == before > 0
    torch.testing.assert_close(static.candidate.weights[0], static.reference.weights[0], rtol=1e-5, atol=0)
    torch.testing.assert_close(again.reference.state_dict(), static.reference.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("flat", [False, True])
def test_batches_feed_a_dense_gcn(flat):
    class OnBatches(DenseGCN):
        def forward(self, batch):
            if flat:
                outer = gb.dense_adjacency(batch)
                inner = outer[: len(batch.labels)]
            else:
                outer, inner = map(gb.dense_adjacency, batch.sampled_subgraphs)
            return super().forward(batch.node_features["x"], outer, inner, batch.labels)

    world, build = pipeline()
    stepper = TrainingStepper(OnBatches((WIDTH, 8, 3)), 0.001, torch.optim.SGD, TRACED, 1e-5, 1e-4)
    for batch in world.fetched(build()).pad_to_fixed_size():
        stepper.step(*(one.to_flat() if flat else one for one in (batch.unpad(), batch)))
    assert stepper.steps == 3
