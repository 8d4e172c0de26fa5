"""A bundle answers as the model does under `no_grad`, with torch's fast path for attention on."""

import numpy as np
import pytest
import torch
from nets import exported
from torch import nn

from dropserve import ExportError

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")

FULL = torch.randint(1, 30, (3, 6), generator=torch.Generator().manual_seed(0))
PADDED = FULL * (torch.arange(6) < torch.tensor([[4], [6], [2]]))
SPECS = ["ids:int64[batch,tokens]"]


class Text(nn.Module):
    def __init__(self, pool, layer=nn.TransformerEncoderLayer, **options):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head, self.pool = nn.Embedding(30, 8), nn.Linear(8, 3), pool
        self.encoder = nn.TransformerEncoder(layer(8, 2, 16, batch_first=True), 1, **options)

    def forward(self, ids):
        hidden = self.encoder(self.embed(ids), src_key_padding_mask=ids == 0)
        return self.head(self.pool(hidden, (ids != 0).unsqueeze(-1)))


def plain_mean(hidden, kept):
    return hidden.mean(1)


MATCHED = {
    "a masked mean": lambda: Text(lambda hidden, kept: (hidden * kept).sum(1) / kept.sum(1)),
    "a tagger": lambda: Text(lambda hidden, kept: hidden, norm=nn.LayerNorm(8)),
    "no nested tensors": lambda: Text(plain_mean, enable_nested_tensor=False),
}


@pytest.mark.parametrize("build", MATCHED.values(), ids=MATCHED)
def test_padded_rows_get_the_answer_of_the_fast_path(build, tmp_path):
    bundle = exported(build(), FULL, tmp_path, inputs=SPECS)
    with torch.no_grad():
        expected = build().eval()(PADDED)
    np.testing.assert_allclose(bundle.predict(PADDED)["output"], expected, atol=1e-5)
    assert bundle.uncertainty(PADDED)["output"].variance.max() > 0


@pytest.mark.parametrize("example", [FULL, PADDED], ids=["no padding", "padding"])
def test_a_model_that_reads_padded_positions_is_refused_with_the_cause(example, tmp_path):
    with pytest.raises(ExportError, match=r"encoder.*zeros at padded[\s\S]*enable_nested_tensor"):
        exported(Text(plain_mean), example, tmp_path, inputs=SPECS)


class Halved(nn.TransformerEncoderLayer):
    def _ff_block(self, x):
        return super()._ff_block(x) / 2


def test_an_override_that_the_fast_path_skips_is_refused_until_that_path_is_off(tmp_path):
    model = Text(plain_mean, Halved, enable_nested_tensor=False).eval()
    with pytest.raises(ExportError, match="answers otherwise under no_grad"):
        exported(model, PADDED, tmp_path, uncertainty=False)
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        bundle = exported(model, PADDED, tmp_path, uncertainty=False)
    finally:
        torch.backends.mha.set_fastpath_enabled(True)
    np.testing.assert_allclose(bundle.predict(PADDED)["output"], model(PADDED).detach(), atol=1e-5)
