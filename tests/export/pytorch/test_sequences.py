"""Packed sequences, projected LSTMs, and the masks of recurrent language models."""

import numpy as np
import pytest
import torch
from nets import assert_matches_torch, assert_same_moments, exported, rows, training_draws
from torch import nn
from torch.autograd import Variable
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from dropserve import InputError

SPECS = ["x:float32[batch,time,4]", "lengths:int64[batch]"]
EXAMPLE = rows(3, 5, 4), torch.tensor([5, 3, 2])
OTHER = rows(4, 7, 4, seed=2), torch.tensor([7, 4, 4, 1])


class Reader(nn.Module):
    def __init__(self, read, kind=nn.GRU, **options):
        super().__init__()
        torch.manual_seed(0)
        self.rnn = kind(4, 6, num_layers=2, dropout=0.3, **options)
        self.read, self.drop, self.start = read, nn.Dropout(0.2), nn.Parameter(rows(4, 1, 6))

    def forward(self, x, lengths):
        return self.read(self, x, lengths)


def packed(x, lengths):
    return pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)


def last_states(self, x, lengths):
    states = self.rnn(packed(x, lengths))[1]
    return torch.cat([*states[0], *states[1]] if isinstance(states, tuple) else [*states], 1)


def masked_mean(self, x, lengths):
    steps = pack_padded_sequence(x.transpose(0, 1), lengths.tolist())
    steps, _ = self.rnn(steps._replace(data=self.drop(steps.data)))
    padded, lengths = nn.utils.rnn.pad_packed_sequence(steps)
    real = torch.arange(x.size(1)).unsqueeze(1) < lengths
    return (padded * real.unsqueeze(2)).sum(0) / lengths.unsqueeze(1)


def sorted_by_hand(self, x, lengths):
    lengths, order = lengths.sort(descending=True)
    _, last = self.rnn(pack_padded_sequence(x[order], lengths.cpu().numpy(), batch_first=True))
    return last[-1][order.argsort()]


def tags(self, x, lengths):
    start = self.start.expand(-1, len(x), -1)
    steps, (h, c) = self.rnn(packed(x, lengths), (start[..., :3].contiguous(), start.contiguous()))
    padded = pad_packed_sequence(steps, batch_first=True, padding_value=-1)[0]
    return self.drop(padded) + (h.sum(0) + c.sum(0)[:, :3]).repeat(1, 2).unsqueeze(1)


def pooled_with_the_padding(self, x, lengths):
    return pad_packed_sequence(self.rnn(packed(x, lengths))[0], batch_first=True)[0].mean(1)


def summed(self, x, lengths):
    padded = pad_packed_sequence(self.rnn(packed(x, lengths))[0], batch_first=True)[0]
    return padded.sum(1) / lengths[:, None]


def unpacked(self, x, lengths):
    start = self.start.expand(-1, len(x), -1)
    return self.rnn(x, (start[..., :3].contiguous(), start.contiguous()))[0].mean(1)


PROJECTED = {"kind": nn.LSTM, "proj_size": 3, "bidirectional": True}
READERS = {
    "lstm": lambda: Reader(last_states, nn.LSTM, bidirectional=True),
    "gru": lambda: Reader(masked_mean, bidirectional=True),
    "rnn": lambda: Reader(sorted_by_hand, nn.RNN, nonlinearity="relu", bias=False),
    "tags": lambda: Reader(tags, **PROJECTED),
    "pooled": lambda: Reader(pooled_with_the_padding),
    "projected": lambda: Reader(unpacked, bias=False, batch_first=True, **PROJECTED),
}


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    return {
        name: exported(build(), EXAMPLE, tmp_path_factory.mktemp(name), inputs=SPECS)
        for name, build in READERS.items()
    }


@pytest.mark.parametrize("name", READERS)
def test_a_recurrent_model_matches_torch_and_its_draws(name, bundles):
    model, bundle = READERS[name](), bundles[name]
    assert_matches_torch(bundle, model, *OTHER)
    estimate = bundle.uncertainty(OTHER, samples=1024)["output"]
    assert_same_moments(estimate, training_draws(model, *OTHER, count=600))
    assert bundle.manifest.batchable == (name != "pooled")


def test_a_mean_over_the_padding_keeps_the_width_that_torch_gives_it(bundles):
    assert_matches_torch(
        bundles["pooled"], READERS["pooled"](), OTHER[0], torch.tensor([2, 4, 3, 1])
    )


def test_rows_need_not_be_sorted_even_where_torch_asks_for_that(bundles):
    order = [3, 0, 2, 1]
    mixed = bundles["gru"].predict(tuple(part[order] for part in OTHER))["output"]
    np.testing.assert_allclose(mixed, bundles["gru"].predict(OTHER)["output"][order], atol=1e-6)


def test_a_sum_over_the_steps_takes_uneven_rows(tmp_path):
    model = Reader(summed, nn.LSTM, bidirectional=True)
    bundle = exported(model, EXAMPLE, tmp_path, inputs=SPECS)
    uneven = [row[:length].tolist() for row, length in zip(*OTHER, strict=True)]
    expected = model.eval()(*OTHER).detach()
    np.testing.assert_allclose(bundle.predict({"x": uneven})["output"], expected, atol=1e-5)


@pytest.mark.parametrize("length", [0, -1, 8, 2**32 + 1])
def test_a_length_that_the_row_cannot_have_is_refused(length, bundles):
    with pytest.raises(InputError, match="'lengths' holds a length"):
        bundles["lstm"].predict((OTHER[0], np.array([7, 4, length, 1])))


class OldMasks(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(rows(9, 4))

    def forward(self, ids):
        if not self.training:
            return self.table[ids].sum(1)
        words = self.table.data.new().resize_((9, 1)).bernoulli_(0.8).expand_as(self.table) / 0.8
        h = (self.table * words)[ids]
        locked = Variable(h.data.new(h.size(0), 1, 4).bernoulli_(0.7), requires_grad=False) / 0.7
        units = h.new()
        units.resize_as_(h)
        units.bernoulli_(0.9).div_(0.9)
        steps = torch.FloatTensor(h.size(0), h.size(1), 1).bernoulli_(0.6) / 0.6
        return (h * locked.expand_as(h) * units * steps).sum(1)


def test_masks_made_with_the_old_constructors_are_sampled(tmp_path):
    model, ids = OldMasks(), torch.tensor([[1, 2, 2, 5], [8, 0, 3, 3]])
    bundle = exported(model, ids[:, :3], tmp_path, inputs=["ids:int64[batch,tokens]"])
    estimate = bundle.uncertainty(ids, samples=2048)["output"]
    assert len(bundle.manifest.sampler.sites) == 4
    assert_same_moments(estimate, training_draws(model, ids))
