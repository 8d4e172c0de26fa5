"""Rows of different lengths get the answers that they get alone: in Python, HTTP and `score`."""

import json

import numpy as np
import pytest
import torch
from nets import exported, rows
from serving import serving
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from dropserve import InputError
from dropserve.offline.score import score

IDS = [[3, 1, 4], [5], [9, 2, 6, 5, 3, 5, 8], [7, 7, 1]]
EXAMPLE = torch.tensor([[1, 2, 3, 4], [5, 6, 0, 0]])
SPECS = ["ids:int64[batch,tokens]"]


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.drop = nn.Parameter(rows(10, 4)), nn.Dropout(0.3)
        self.rnn = nn.GRU(4, 4, bidirectional=True, batch_first=True)


class Packs(Reader):
    def forward(self, ids, lengths):
        steps = pack_padded_sequence(self.drop(self.table[ids]), lengths, True, False)
        return self.rnn(steps)[1].sum(0)


class Masks(Reader):
    def forward(self, ids, mask):
        return (self.drop(self.table[ids]) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class Leaks(Reader):
    """Its backward pass reads the padding before the mask is applied."""

    def forward(self, ids, mask):
        return (self.rnn(self.drop(self.table[ids]))[0] * mask[..., None]).sum(1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("uneven")


@pytest.fixture(scope="module")
def bundles(folder):
    masked = (EXAMPLE, (EXAMPLE > 0).long()), [*SPECS, "mask:int64[batch,tokens]"]
    given = {Packs: ((EXAMPLE, torch.tensor([4, 2])), SPECS), Masks: masked, Leaks: masked}
    return {
        kind: exported(kind(), example, folder / kind.__name__, inputs=specs)
        for kind, (example, specs) in given.items()
    }


def told(kind, ids):
    return ids, [len(row) if kind is Packs else [1] * len(row) for row in ids]


@pytest.mark.parametrize(("kind", "extent"), [(Packs, "lengths"), (Masks, "mask"), (Leaks, None)])
def test_each_row_gets_the_answer_that_it_gets_alone(kind, extent, bundles):
    bundle = bundles[kind]
    assert bundle.manifest.extent == extent
    for ask in (
        lambda x: bundle.predict(x)["output"],
        lambda x: bundle.uncertainty(x)["output"].variance,
    ):
        alone = np.concatenate([ask(told(kind, [row])) for row in IDS])
        for inputs in [told(kind, IDS), *([IDS, {"ids": IDS}] if extent else [])]:
            np.testing.assert_allclose(ask(inputs), alone, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "inputs", "cause"),
    [
        (Packs, (IDS, [3, 2, 7, 3]), "greater than that of its row"),
        (Packs, [[1], []], "empty row"),
        (Packs, [[1], [[1], [2]]], "another shape"),
        (Packs, [[1] * 5000, *[[1]] * 5000], "too unequal"),
        (Masks, (IDS, [[1] * 7] * 4), "differs from another input"),
        (Leaks, IDS, "1 given where 2 are needed"),
    ],
)
def test_rows_that_do_not_fit_are_refused(kind, inputs, cause, bundles):
    with pytest.raises(InputError, match=cause):
        bundles[kind].predict(inputs)


def test_a_file_of_uneven_rows_is_scored(bundles, folder):
    lines = [json.dumps({"ids": row, "lengths": len(row)}) for row in IDS]
    (folder / "rows.jsonl").write_text("\n".join(lines))
    score(folder / "Packs/bundle", folder / "rows.jsonl", folder / "out.npz", device="cpu")
    expected = bundles[Packs].predict(IDS)["output"]
    np.testing.assert_allclose(np.load(folder / "out.npz")["output"], expected, atol=1e-5)


def test_a_server_takes_uneven_rows(bundles, folder):
    with serving(
        *(f"{kind.__name__}={folder / kind.__name__}/bundle" for kind in bundles)
    ) as server:
        for kind, inputs in (
            (Packs, {"ids": IDS}),
            (Leaks, dict(zip(("ids", "mask"), told(Leaks, IDS), strict=True))),
        ):
            reply = server.outputs("/uncertainty", model=kind.__name__, inputs=inputs)
            expected = bundles[kind].uncertainty(inputs)["output"].mean
            np.testing.assert_allclose(reply["output"]["mean"], expected, atol=1e-5)
