import pytest
import torch
from torch import nn

from optimum import attune

from .models import Net, batch, copy_of, origin


class Loop:
    def __init__(self, device, fused, scale=2.0**16, clips=False):
        torch.manual_seed(0)
        self.model, self.device, self.clips = Net(dropout=0.2).to(device), device, clips
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=fused)
        self.scaler = torch.amp.GradScaler(device.type, init_scale=scale)

    def watch(self, folder):
        return attune.NanWatch(self.model, self.optimizer, folder, scaler=self.scaler)

    def run(self, steps, loss=torch.mean, **fault):
        for _ in range(steps):
            with torch.autocast(self.device.type, torch.float16):
                value = loss(self.model(**batch(device=self.device, **fault)).float())
            self.scaler.scale(value).backward()
            if self.clips:
                self.scaler.unscale_(self.optimizer)
                nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.zero_grad()


@pytest.mark.parametrize("clips", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_routine_overflow_trains_as_it_does_unwatched(tmp_path, device, fused, clips):
    plain = Loop(device, fused, 2.0**22, clips)
    start = copy_of(plain.model.parameters())
    plain.run(12)
    watched = Loop(device, fused, 2.0**22, clips)
    with watched.watch(tmp_path):
        watched.run(12)
    assert watched.scaler.get_scale() == plain.scaler.get_scale() < 2.0**18
    assert all(map(torch.equal, watched.model.parameters(), plain.model.parameters()))
    assert not any(map(torch.equal, watched.model.parameters(), start))
    assert "step" not in vars(watched.scaler)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    ("fault", "expected"), [({"strength": 100.0}, ("gate", "exp")), ({"keep": 0.0}, ("root", "SqrtBackward0"))]
)
def test_a_fault_at_any_scale_stops_at_once_and_overflow_is_not_blamed(tmp_path, device, fused, fault, expected):
    loop = Loop(device, fused, 2.0**17)
    with pytest.raises(attune.NonFiniteGradientError, match="whatever the loss scale") as caught, loop.watch(tmp_path):
        loop.run(1, **fault)
    assert origin(caught.value.finding) == expected
    assert attune.replay(Net(dropout=0.2).to(device), caught.value.path) == caught.value.finding


def test_a_loss_that_is_always_nan_stops_once_the_scale_has_collapsed(tmp_path, device):
    loop = Loop(device, fused=False)
    with pytest.raises(attune.NonFiniteGradientError) as caught, loop.watch(tmp_path):
        loop.run(40, loss=lambda output: (output * 0).sqrt().mean())
    assert (caught.value.step, origin(caught.value.finding)) == (32, ("", "loss"))


def test_a_scaler_that_was_not_passed_is_asked_for(tmp_path, device):
    loop = Loop(device, fused=True)
    with pytest.raises(ValueError, match="scaler="), attune.NanWatch(loop.model, loop.optimizer, tmp_path):
        loop.run(1)
    loop = Loop(device, fused=False, scale=1.0)
    with pytest.warns(UserWarning, match="scaler="), attune.NanWatch(loop.model, loop.optimizer, tmp_path):
        loop.run(1)


def test_a_disabled_scaler_excuses_nothing(tmp_path, device):
    loop = Loop(device, fused=False)
    loop.scaler = torch.amp.GradScaler(device.type, enabled=False)
    with pytest.raises(attune.NonFiniteGradientError, match="step 1"), loop.watch(tmp_path):
        loop.run(1, loss=lambda output: output.sum() * 1e9)
