"""A trace that fails inside a library names the user's line and the layer."""

import pytest
import torch
from nets import Net, exported, rows
from torch import nn

from dropserve import ExportError


class Windows(nn.Module):
    def forward(self, h):
        return nn.functional.avg_pool1d(h, int(h.abs().sum() > 0))


class Spectrum(nn.Module):
    def forward(self, h):
        return torch.special.bessel_j0(h)


@pytest.mark.parametrize(("kind", "code"), [(Windows, "avg_pool1d"), (Spectrum, "bessel_j0")])
def test_a_failure_names_the_line_and_the_layer(kind, code, tmp_path):
    model = Net(lambda self, h: self.odd(h), odd=nn.Sequential(kind()))
    where = rf"test_trace_failures\.py:\d+ .*{code}.*\n  in odd\.0 \({kind.__name__}\)"
    with pytest.raises(ExportError, match=where):
        exported(model, rows(2, 8), tmp_path)
