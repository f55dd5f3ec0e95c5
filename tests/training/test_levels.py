"""The level scheduler."""

import json
from itertools import pairwise, product

import numpy as np
import pytest
import torch

import ternkit
from support import BACKENDS, error
from ternkit._tensors.allocation import bit_error
from ternkit._training.levels import replanned


def test_the_worked_example():
    plans = [[6, 10, 14]]
    for _ in range(5):
        plans.append(replanned((100, 10, 1), plans[-1], [20] * 3))
    assert plans[1:] == [[8, 10, 12], [10, 10, 10], [12, 10, 8], [13, 10, 7], [13, 10, 7]]


def test_a_tiny_lead_moves_nothing():
    assert replanned((1, 1.01), [9, 8], [20, 20]) == [9, 8]
    assert replanned((1, 1.2), [9, 8], [20, 20]) == [8, 9]


def test_a_move_is_the_best_within_reach():
    random = np.random.default_rng(0)
    for _ in range(50):
        costs = 10 ** random.uniform(-3, 3, 4)
        widths = random.integers(4, 9, 4).tolist()
        reach = product(*(range(max(4, bits - 2), min(8, bits + 2) + 1) for bits in widths))
        errors = {plan: sum(map(bit_error, costs, plan)) for plan in reach if sum(plan) == sum(widths)}
        best = min(errors, key=errors.get)
        assert replanned(costs, widths, [8] * 4) == (
            list(best) if errors[best] < 0.98 * errors[tuple(widths)] else widths
        )


@pytest.fixture
def table(tmp_path):
    random = np.random.default_rng(0)
    np.savez(path := tmp_path / "a.npz", x=random.standard_normal((32, 9), np.float32), y=np.arange(32) % 3)
    return path


class Levelled(torch.autograd.Function):
    """Rounds its input on the way forward, or its gradient on the way back."""

    @staticmethod
    def rounded(x, bits):
        step = x.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1) if bits else None
        return (x / step).round() * step if bits else x

    @staticmethod
    def forward(context, x, forward, backward):
        context.bits = backward
        return Levelled.rounded(x, forward).clone()

    @staticmethod
    def backward(context, dy):
        return Levelled.rounded(dy, context.bits), None, None


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_step_rounds_as_planned(backend, table, tmp_path):
    options = {"precision": "f32", "hidden": [12], "batch": 32, "validation": table, "backend": backend}
    options |= {"optimizer": "sgd", "lr": 1, "clip": 0, "schedule": "fixed", "precision_budget": 9}
    before, after = (ternkit.train(table, steps, **options)._runtime.source.weights for steps in (0, 1))
    w1, b1, gain, shift, w2, b2 = weights = [
        torch.tensor(t.data.squeeze(), requires_grad=True) for t in before.values()
    ]

    def linear(x, weight, bias, bits):
        return Levelled.apply(Levelled.apply(x, bits, 0) @ weight.T, 0, bits) + bias

    x, y = (torch.tensor(array) for array in np.load(table).values())
    hidden = torch.nn.functional.layer_norm(linear(x, w1, b1, 5), [12], gain, shift)
    torch.nn.functional.cross_entropy(linear(hidden * torch.sigmoid(1.702 * hidden), w2, b2, 4), y).backward()
    for name, weight in zip(before, weights, strict=True):
        assert error((before[name].data - after[name].data).squeeze(), weight.grad.numpy()) < 1e-3, name


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_plan_is_logged_and_survives_a_resume(backend, table, tmp_path):
    options = {"hidden": [200, 8, 8], "schedule": "fixed", "warmup": 0, "precision_budget": 24, "replan_interval": 2}
    whole, path, log = (tmp_path / name for name in ("whole.nnckpt", "a.nnckpt", "log"))
    ternkit.train(table, 5, save=whole, log=log, backend=backend, **options)
    ternkit.train(table, 3, save=path, backend=backend, **options)
    ternkit.train(table, 5, resume=path, save=path, backend=backend)
    assert path.read_bytes() == whole.read_bytes()
    rows = [row for row in map(json.loads, log.read_text().splitlines()) if "forward_bits" in row]
    assert 0 < rows[1]["step"] < 3
    for key in ("forward_bits", "backward_bits"):
        plans = np.array([list(row[key].values()) for row in rows])
        assert plans[0].tolist() == [6] * 4 and set(plans.sum(axis=1)) == {24} and plans.min() >= 4
        assert all(np.abs(new - old).max() <= 2 for old, new in pairwise(plans))
    with pytest.raises(ternkit.TernkitError, match="--precision-budget must be as in"):
        ternkit.train(table, 10, resume=path, precision_budget=25)


def test_recomputing_and_eager_updates_change_nothing(tmp_path, run):
    (text := tmp_path / "a.txt").write_text(json.__doc__[:1500])
    common = ["train", "--data", text, "--steps", 5, "--layers", 1, "--width", 24, "--heads", 2, "--vocabulary", 260]
    common += ["--context", 16, "--clip", 0, "--precision-budget", 42, "--replan-interval", 2, "--save"]
    assert "forward bits 6 to 6" in run(*common, tmp_path / "a.nnmodel").err
    run(*common, tmp_path / "b.nnmodel", "--recompute", "--eager-updates")
    assert (tmp_path / "a.nnmodel").read_bytes() == (tmp_path / "b.nnmodel").read_bytes()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision_budget": 8}, "12 to 60, not 8"),
        ({"precision_budget": 61}, "12 to 60, not 61"),
        ({"precision_budget": 12, "freeze": ["*.weight"]}, "needs a linear layer"),
        ({"replan_interval": 5}, "needs --precision-budget"),
    ],
)
def test_bad_options(options, message, table):
    with pytest.raises(ternkit.TernkitError, match=message):
        ternkit.train(table, 1, **options)
