import numpy as np
import pytest
import torch
from torch import nn

from dropserve import InputError
from dropserve.models import MLP, ResNet, StochasticDepth, split_digits, train, train_digits


@pytest.mark.parametrize(
    ("build", "options", "shape"),
    [
        (MLP, {}, (3, 64)),
        (ResNet, {}, (3, 1, 8, 8)),
        (ResNet, {"widths": (8, 8, 16), "blocks": 3}, (3, 1, 28, 28)),
    ],
)
def test_the_twin_takes_the_same_weights_and_draws_nothing(build, options, shape):
    network = build(**options, convention="inverted").eval()
    twin = build(**options, survival=1, dropout=0).eval()
    twin.load_state_dict(network.state_dict())
    x = torch.randn(shape)
    assert torch.equal(twin(x), network(x))

    state = torch.get_rng_state()
    assert twin.train()(x).shape == (3, 10)
    assert torch.equal(torch.get_rng_state(), state)
    assert not torch.equal(network.train()(x), network(x))


def test_survival_falls_linearly_across_stages():
    layers = [module for module in ResNet().modules() if isinstance(module, StochasticDepth)]
    assert [layer.survival for layer in layers] == [0.875, 0.75, 0.625, 0.5]


def test_the_demo_network_reads_held_out_digits():
    network, held_out = train_digits()
    guesses = network(torch.from_numpy(held_out.images)).argmax(1).numpy()
    assert not network.training
    assert (guesses == held_out.labels).mean() > 0.97


def test_no_held_out_digit_is_trained_on():
    seen, held_out = ({image.tobytes() for image in part.images} for part in split_digits())
    assert (len(seen), len(held_out)) == (1437, 360)
    assert seen.isdisjoint(held_out)


def test_training_repeats_for_a_seed_and_spares_the_global_generator():
    x = np.random.default_rng(0).normal(size=(65, 4))

    def losses(seed):
        torch.manual_seed(0)
        network = MLP(4, 1, width=16)
        state = torch.get_rng_state()
        history = train(network, x, x[:, :1], epochs=30, loss=nn.MSELoss(), seed=seed)
        assert torch.equal(torch.get_rng_state(), state)
        return history

    first = losses(1)
    assert first == losses(1) != losses(2)
    assert first[-1] < first[0] / 2


def test_rows_without_targets_are_refused():
    with pytest.raises(InputError, match="5 rows and 4 targets"):
        train(MLP(), torch.zeros(5, 64), torch.zeros(4))
