"""Reference networks with dropout and stochastic depth.

With `survival=1` and `dropout=0` each is its own twin without them, and takes the same weights.
"""

from collections.abc import Sequence

from torch import Tensor, nn

from ..errors import InputError
from .depth import Convention, Mode, StochasticDepth, linear_survival


def _dropout(rate: float) -> nn.Module:
    return nn.Dropout(rate) if rate else nn.Identity()


class MLP(nn.Module):
    """A residual MLP, with dropout in each branch and before the head.

    `survival` is that of the last block; the others follow the linear schedule.
    """

    def __init__(
        self,
        features: int = 64,
        outputs: int = 10,
        *,
        width: int = 128,
        blocks: int = 2,
        dropout: float = 0.1,
        survival: float = 0.8,
        convention: Convention = "huang",
        mode: Mode = "batch",
    ) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(features, width), nn.ReLU())
        self.blocks = nn.Sequential()
        for rate in linear_survival(blocks, survival):
            branch = nn.Sequential(
                nn.Linear(width, width), nn.ReLU(), _dropout(dropout), nn.Linear(width, width)
            )
            self.blocks.append(StochasticDepth(branch, rate, convention=convention, mode=mode))
        self.dropout = _dropout(dropout)
        self.head = nn.Linear(width, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.dropout(self.blocks(self.stem(x))))


def _convolution(before: int, after: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    return [
        nn.Conv2d(before, after, kernel, stride, kernel // 2, bias=False),
        nn.BatchNorm2d(after),
    ]


class _Block(nn.Module):
    def __init__(
        self, before: int, after: int, stride: int, rate: float, convention: Convention, mode: Mode
    ) -> None:
        super().__init__()
        branch = nn.Sequential(
            *_convolution(before, after, 3, stride), nn.ReLU(), *_convolution(after, after, 3)
        )
        self.residual = StochasticDepth(branch, rate, convention=convention, mode=mode)
        self.shortcut = nn.Sequential(
            *(_convolution(before, after, 1, stride) if stride > 1 else ())
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.residual(x, self.shortcut(x)).relu()


class ResNet(nn.Module):
    """A ResNet for small images of any size, with dropout before the head.

    There is a stage of `blocks` blocks for each of `widths`, and each later stage halves the image.
    `survival` is that of the last block; the others follow the linear schedule.
    """

    def __init__(
        self,
        channels: int = 1,
        outputs: int = 10,
        *,
        widths: Sequence[int] = (16, 32),
        blocks: int = 2,
        dropout: float = 0.2,
        survival: float = 0.5,
        convention: Convention = "huang",
        mode: Mode = "batch",
    ) -> None:
        super().__init__()
        if not widths or blocks < 1:
            raise InputError("A ResNet needs at least one width, and at least one block for each.")
        self.stem = nn.Sequential(*_convolution(channels, widths[0], 3), nn.ReLU())
        self.blocks = nn.Sequential()
        before = widths[0]
        for index, rate in enumerate(linear_survival(len(widths) * blocks, survival)):
            stage, place = divmod(index, blocks)
            stride = 2 if stage > 0 and place == 0 else 1
            self.blocks.append(_Block(before, widths[stage], stride, rate, convention, mode))
            before = widths[stage]
        self.dropout = _dropout(dropout)
        self.head = nn.Linear(before, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.dropout(self.blocks(self.stem(x)).mean((2, 3))))
