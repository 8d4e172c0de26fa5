import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binomtest
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from dropserve.models import StochasticDepth, linear_survival
from dropserve.models.depth import computing_every_branch

conventions = pytest.mark.parametrize("convention", ["huang", "inverted"])
modes = pytest.mark.parametrize("mode", ["row", "batch"])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Counted(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x


class Gates(TorchDispatchMode):
    """Give each draw the next of these outcomes."""

    def __init__(self, outcomes):
        super().__init__()
        self.outcomes = iter(outcomes)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket is torch.ops.aten.bernoulli_:
            return args[0].fill_(next(self.outcomes))
        return operator(*args, **kwargs or {})


def gates_of(layer, passes):
    """[pass, row, ...]: the gate that each unit met, for a branch that returns its input."""
    return torch.stack([layer(torch.ones(8, 2, 3)) - 1 for _ in range(passes)])


@conventions
@modes
@pytest.mark.parametrize("survival", [0.25, 0.8])
def test_drop_counts_and_the_expectation(convention, mode, survival):
    layer = StochasticDepth(nn.Identity(), survival, convention=convention, mode=mode)
    gates = gates_of(layer, 2000)
    kept = 1 if convention == "huang" else 1 / survival
    assert gates.unique().tolist() == pytest.approx([0, kept])
    assert (gates == gates[:, :, :1, :1]).all()
    assert (gates == gates[:, :1]).all() == (mode == "batch")

    draws = gates[:, :, 0, 0] if mode == "row" else gates[:, 0, 0, 0]
    assert binomtest(int(draws.count_nonzero()), draws.numel(), survival).pvalue > 1e-3
    error = draws.std() / math.sqrt(draws.numel())
    assert abs(draws.mean() - gates_of(layer.eval(), 1).mean()) < 4 * error


@modes
@pytest.mark.parametrize(("convention", "scale"), [("huang", 0.6), ("inverted", 1)])
def test_the_test_time_rule(convention, scale, mode):
    branch, x, skip = nn.Linear(3, 5), torch.randn(4, 3), torch.randn(4, 5)
    layer = StochasticDepth(branch, 0.6, convention=convention, mode=mode).eval()
    state = torch.get_rng_state()
    assert torch.equal(layer(x, skip), skip + scale * branch(x))
    assert torch.equal(torch.get_rng_state(), state)


@conventions
@modes
@settings(derandomize=True, deadline=None, max_examples=15)
@given(survivals=st.lists(st.floats(0.05, 0.95), min_size=1, max_size=4))
def test_the_mean_over_every_sub_network_is_the_plain_network(convention, mode, survivals):
    layers = [
        StochasticDepth(nn.Linear(3, 3), survival, convention=convention, mode=mode)
        for survival in survivals
    ]
    network, x = nn.Sequential(*layers).double(), torch.randn(2, 3).double()
    mean = 0
    for kept in itertools.product([0, 1], repeat=len(layers)):
        chance = math.prod(p if on else 1 - p for p, on in zip(survivals, kept, strict=True))
        with Gates(kept):
            mean = mean + chance * network(x)
    torch.testing.assert_close(mean, network.eval()(x))


@conventions
def test_a_dropped_branch_is_computed_only_on_request(convention):
    layer = StochasticDepth(Counted(), 0.5, convention=convention)
    with computing_every_branch():
        multiplied = gates_of(layer, 50)
    assert layer.branch.calls == 50

    torch.manual_seed(0)
    skipped = gates_of(layer, 50)
    assert torch.equal(skipped, multiplied)
    assert layer.branch.calls - 50 == skipped[:, 0, 0, 0].count_nonzero() < 50


def test_an_activation_in_place_after_a_dropped_branch_spares_the_input():
    x = -torch.ones(2, 3)
    with Gates([0]):
        StochasticDepth(nn.Identity(), 0.5, convention="huang")(x).relu_()
    assert (x == -1).all()


@modes
@pytest.mark.parametrize("strict", [False, True])
def test_training_mode_can_be_captured_with_its_draw(mode, strict):
    layer = StochasticDepth(nn.Identity(), 0.5, convention="huang", mode=mode)
    with computing_every_branch():
        program = torch.export.export(layer, (torch.ones(8, 2, 3),), strict=strict)
    assert gates_of(program.module(), 30).unique().tolist() == [0, 1]


def test_training_mode_compiles_to_one_graph():
    layer = StochasticDepth(nn.Identity(), 0.5, convention="huang")
    compiled = torch.compile(layer, backend="eager", fullgraph=True)
    assert gates_of(compiled, 30).unique().tolist() == [0, 1]


def test_the_linear_schedule():
    assert linear_survival(4) == [0.875, 0.75, 0.625, 0.5]
    assert linear_survival(2, last=0.8) == pytest.approx([0.9, 0.8])
    assert linear_survival(3, last=1) == [1, 1, 1]


@pytest.mark.parametrize(
    "wrong",
    [
        {"survival": 0},
        {"survival": 1.5},
        {"survival": math.nan},
        {"convention": "timm"},
        {"mode": "sample"},
    ],
)
def test_bad_settings_are_refused_at_construction(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        StochasticDepth(nn.Identity(), **{"survival": 0.5, "convention": "huang", **wrong})
