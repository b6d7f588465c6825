"""`capture` on a CPU. Its replays are tested in tests/gpu."""

import pytest
import torch

import gbpipes as gb


def test_each_call_is_one_plain_step_with_the_schedulers_rate():
    weight = torch.nn.Parameter(torch.zeros(()))
    optimizer = torch.optim.SGD([weight], lr=8)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def step(x, *, sign):
        """Descend."""
        optimizer.zero_grad()
        (weight * x * sign).backward()
        optimizer.step()
        return {"weight": weight, "note": float(x)}

    captured, results = gb.capture(step, optimizers=[optimizer]), []
    for _ in range(5):
        results.append(captured(torch.ones(()), sign=-1))
        scheduler.step()
    assert [result["weight"].item() for result in results] == [8, 12, 14, 15, 15.5]
    assert not results[0]["weight"].requires_grad and results[0]["note"] == 1
    assert captured.__doc__ == "Descend."


def test_optimizers_are_left_as_they_are():
    optimizer = torch.optim.Adam([torch.nn.Parameter(torch.zeros(1))], lr=0.5)
    gb.capture(optimizer.step, optimizers=optimizer)()
    assert optimizer.param_groups[0]["lr"] == 0.5 and not optimizer.param_groups[0]["capturable"]


@pytest.mark.parametrize("step, optimizers", [(3, ()), (print, [torch.nn.Linear(1, 1)]), (print, None)])
def test_bad_arguments(step, optimizers):
    with pytest.raises(TypeError):
        gb.capture(step, optimizers=optimizers)
