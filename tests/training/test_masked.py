"""Each masked operation equals the plain one on the real rows, whatever the padding holds."""

import copy
import functools
import inspect
import warnings

import pytest
import torch
import torch.nn.functional as F

import gbpipes as gb

NAN = float("nan")
MASK = torch.tensor([True, False, True, True, False, True, False])


def rand(*shape):
    return torch.rand(7, *shape, dtype=torch.float64, generator=torch.Generator().manual_seed(len(shape) + sum(shape)))


def spoiled(values, mask=MASK):
    values = values.clone()
    values[~mask] = NAN if values.is_floating_point() else -100
    return values


CLASSES = torch.tensor([2, 0, 1, -100, 1, 2, 0])
WEIGHT = torch.tensor([0.1, 0.02, 0.3], dtype=torch.float64)
BCE = gb.masked_binary_cross_entropy_with_logits, F.binary_cross_entropy_with_logits
LOSSES = {
    "classes": (gb.masked_cross_entropy, F.cross_entropy, CLASSES, {}),
    "weights": (gb.masked_cross_entropy, F.cross_entropy, CLASSES, {"weight": WEIGHT, "label_smoothing": 0.1}),
    "ignored": (gb.masked_cross_entropy, F.cross_entropy, CLASSES.clamp(min=0), {"ignore_index": 0}),
    "soft": (gb.masked_cross_entropy, F.cross_entropy, rand(3).flip(0).softmax(1), {"weight": WEIGHT}),
    "binary": (*BCE, rand(3).round(), {"pos_weight": WEIGHT}),
    "mse": (gb.masked_mse_loss, F.mse_loss, rand(3).flip(0) / 2, {}),
    "l1": (gb.masked_l1_loss, F.l1_loss, rand(3).flip(0) / 2, {}),
    "nll": (functools.partial(gb.masked_loss, F.nll_loss), F.nll_loss, CLASSES, {"weight": WEIGHT}),
    "huber": (functools.partial(gb.masked_loss, F.huber_loss), F.huber_loss, rand(3) * 5, {"delta": 0.5}),
    "log": (functools.partial(gb.masked_loss, F.binary_cross_entropy), F.binary_cross_entropy, rand(3).round(), {}),
}


def with_gradient(function, x):
    x = x.clone().requires_grad_()
    result = function(x)
    weights = torch.arange(1, result.numel() + 1, dtype=result.dtype).view(result.shape)
    return result, torch.autograd.grad(result, x, weights)[0]


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_and_its_gradient_are_those_of_the_real_rows(name, reduction):
    masked, plain, target, options = LOSSES[name]
    options = {**options, "reduction": reduction}
    expected = with_gradient(lambda x: plain(x[MASK], target[MASK], **options), rand(3))
    actual = with_gradient(lambda x: masked(x, spoiled(target), MASK, **options), spoiled(rand(3)))
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(masked(rand(3), target, None, **options), plain(rand(3), target, **options))


@pytest.mark.parametrize("name", LOSSES)
def test_an_all_padding_batch_has_no_loss_and_no_gradient(name):
    masked, _, target, options = LOSSES[name]
    none = torch.zeros(7, dtype=torch.bool)
    loss, gradient = with_gradient(lambda x: masked(x, spoiled(target, none), none, **options), spoiled(rand(3), none))
    assert loss == 0 and not gradient.any()


def test_padded_class_labels_need_no_mask_and_may_have_any_integer_dtype():
    expected = F.cross_entropy(rand(3)[MASK], CLASSES[MASK])
    torch.testing.assert_close(gb.masked_cross_entropy(rand(3), spoiled(CLASSES).int()), expected)
    labels = rand().round()
    torch.testing.assert_close(BCE[0](rand(), spoiled(labels.long()), MASK), BCE[1](rand()[MASK], labels[MASK]))


def test_a_typed_loss_weighs_every_real_row_alike():
    x, y = rand(3), spoiled(rand(3).flip(0))

    def split(values):
        return {"a": values[:2], "b": values[2:]}

    actual = gb.masked_mse_loss({**split(x), "unlabelled": x}, split(y), split(MASK))
    torch.testing.assert_close(actual, F.mse_loss(x[MASK], y[MASK]))


def test_half_precision_sums_do_not_overflow():
    values, mask = torch.full((5000,), 100, dtype=torch.float16), torch.arange(5000) < 4000
    assert gb.masked_mean(values, mask) == 100 and gb.masked_mean(values, mask).dtype == torch.float16
    assert gb.masked_l1_loss(values, torch.zeros_like(values), mask) == 100


@pytest.mark.parametrize("dim", [None, 0])
def test_mean(dim):
    expected = with_gradient(lambda x: x[MASK].mean(dim), rand(2, 3))
    torch.testing.assert_close(with_gradient(lambda x: gb.masked_mean(x, MASK, dim), spoiled(rand(2, 3))), expected)
    assert not gb.masked_mean(spoiled(rand(2)), torch.zeros_like(MASK), dim).any()


def test_the_mean_of_bools_is_a_fraction():
    assert gb.masked_mean(CLASSES == 2, MASK) == 0.5


@pytest.mark.parametrize("reduce", ["mean", "sum", "max", "min"])
def test_pooling(reduce):
    batch = torch.tensor([0, 0, 0, 2, -1, 2, 99])
    x = rand(3) - 0.5
    x[3], x[5, 0], x[5, 1] = 0, -1, 1  # a maximum and a minimum of exactly 0

    def plain(x):
        method = {"max": "amax", "min": "amin"}.get(reduce, reduce)
        rows = [x[MASK & (batch == graph)] for graph in range(4)]
        return torch.stack([getattr(part, method)(0) if len(part) else x.new_zeros(3) for part in rows])

    actual = with_gradient(lambda x: gb.masked_pool(x, batch, 4, MASK, reduce), spoiled(x))
    torch.testing.assert_close(actual, with_gradient(plain, x))
    whole = (x * 100).round()
    torch.testing.assert_close(gb.masked_pool(whole.long(), batch, 4, MASK, reduce).double(), plain(whole))


@pytest.mark.parametrize("options", [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}])
def test_batch_norm_matches_torchs_on_the_real_rows(options):
    plain, masked = torch.nn.BatchNorm1d(3, **options).double(), gb.MaskedBatchNorm(3, **options).double()
    for parameter in plain.parameters():
        parameter.data += WEIGHT
    masked.load_state_dict(plain.state_dict())
    for step, training in enumerate([True, True, True, False]):
        x = rand(3) ** (step + 1)
        expected = with_gradient(lambda x: plain.train(training)(x[MASK]), x)  # noqa: B023
        actual = with_gradient(lambda x: masked.train(training)(x, MASK)[MASK], spoiled(x))  # noqa: B023
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(masked.state_dict(), plain.state_dict())
    assert not masked(spoiled(x), MASK)[~MASK].any()


@pytest.mark.parametrize("real", [0, 1])
def test_batch_norm_learns_nothing_from_too_few_rows(real):
    norm, mask = gb.MaskedBatchNorm(3, momentum=None).double(), torch.arange(7) < real
    before = copy.deepcopy(norm.state_dict())
    results = with_gradient(lambda x: norm(x, mask), spoiled(rand(3), mask))
    assert all(result.isfinite().all() for result in results)
    torch.testing.assert_close(norm.state_dict(), before)


def test_all_compile_as_one_graph():
    norm = gb.MaskedBatchNorm(3).double()

    def everything(x, mask):
        x = norm(x, mask)
        pooled = sum(gb.masked_pool(x, CLASSES.clamp(min=0), 3, mask, reduce).sum() for reduce in ("mean", "max"))
        losses = sum(masked(x, target, mask, **options) for masked, _, target, options in list(LOSSES.values())[:-1])
        return pooled + losses + gb.masked_mean(x * x, mask)

    compiled = torch.compile(everything, backend="aot_eager", fullgraph=True, dynamic=False)
    actual, expected = (with_gradient(functools.partial(f, mask=MASK), rand(3)) for f in (compiled, everything))
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: gb.masked_mean(rand(), MASK.long()), TypeError, "bool tensor"),
        (lambda: gb.masked_mean(rand(), MASK[:1]), ValueError, r"\(1,\) and \(7,\)"),
        (lambda: gb.masked_mean(rand(), MASK, across_ranks="yes"), TypeError, "process group"),
        (lambda: gb.masked_mse_loss(rand(), None, MASK), ValueError, "target must be"),
        (lambda: gb.masked_mse_loss(rand(), {"a": rand()}, MASK), ValueError, "type 'a'"),
        (lambda: gb.masked_mse_loss(rand(), rand(), MASK, reduction="none"), ValueError, "'mean', 'sum'"),
        (lambda: gb.masked_mse_loss(rand(), rand(), MASK, reduction="sum", across_ranks=True), ValueError, "divisor"),
        (lambda: gb.masked_loss(torch.nn.MSELoss(), rand(), rand(), MASK), TypeError, "F.mse_loss"),
        (lambda: gb.masked_pool(rand(), CLASSES[:3], 3, MASK), ValueError, "each of 7 rows"),
        (lambda: gb.masked_pool(rand(), CLASSES, 3, MASK), IndexError, "-100"),
        (lambda: gb.masked_mse_loss(rand(1), rand(), MASK), ValueError, r"must have shape \(7, 1\)"),
        (lambda: gb.masked_cross_entropy(rand(3), CLASSES[:, None]), ValueError, r"must have shape \(7,\)"),
        (lambda: gb.masked_mean(rand(), MASK, dim=1), ValueError, "dim must be"),
        (lambda: gb.MaskedBatchNorm(4)(rand(3), MASK), ValueError, r"\(N, 4\)"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.parametrize("loss", [F.mse_loss, F.l1_loss, F.huber_loss])
def test_weights_of_entries_count_in_the_mean_as_in_torch(loss):
    if "weight" not in inspect.signature(loss).parameters:
        pytest.skip("needs torch 2.6")
    output, target, weight = rand(3), rand(3).flip(0), rand(3).flip(1) * 5
    actual = gb.masked_loss(loss, output, target, MASK, weight=spoiled(weight))
    torch.testing.assert_close(actual, loss(output[MASK], target[MASK], weight=weight[MASK]))


def test_the_keywords_of_a_partial_loss_count_in_the_mean():
    loss = functools.partial(F.cross_entropy, weight=WEIGHT)
    torch.testing.assert_close(gb.masked_loss(loss, rand(3), CLASSES, MASK), loss(rand(3)[MASK], CLASSES[MASK]))
    with pytest.raises(ValueError, match="a reduction of its own"):
        gb.masked_loss(functools.partial(F.mse_loss, reduction="sum"), rand(3), rand(3), MASK)


@pytest.mark.parametrize("slots", [3, 7])
@pytest.mark.parametrize("name", LOSSES)
def test_the_loss_of_a_stack_is_that_of_its_real_rows(name, slots):
    masked, plain, target, options = LOSSES[name]
    output, target, mask = (torch.stack([t[:slots], t[-slots:]]) for t in (rand(3), target, MASK))
    expected = with_gradient(lambda x: plain(x[mask], target[mask], **options), output)
    actual = with_gradient(lambda x: masked(x, spoiled(target, mask), mask, **options), spoiled(output, mask))
    torch.testing.assert_close(actual, expected)


def test_a_stack_needs_its_mask_to_tell_where_the_classes_are():
    target = torch.zeros(7, 3, dtype=torch.int64)
    with pytest.raises(ValueError, match="stack of packs, pass its mask"):
        gb.masked_cross_entropy(rand(3, 4), target)
    with pytest.warns(gb.GBWarning, match="stack of packs, pass its mask"):
        torch.testing.assert_close(gb.masked_cross_entropy(rand(3, 3), target), F.cross_entropy(rand(3, 3), target))


@pytest.mark.parametrize("compiled", [False, True])
def test_batch_norm_warns_if_it_takes_statistics_with_no_mask(compiled):
    norm = gb.MaskedBatchNorm(3).double()
    model = torch.nn.Sequential(norm)
    with pytest.warns(gb.GBWarning, match="MaskedBatchNorm got no mask"):
        out = (torch.compile(model, backend="eager", fullgraph=True) if compiled else model)(rand(3))
    with warnings.catch_warnings():
        warnings.simplefilter("error", gb.GBWarning)
        torch.testing.assert_close([norm(rand(3), None), norm(x=rand(3), mask=None)], [out, out])
        model.eval()(rand(3))
