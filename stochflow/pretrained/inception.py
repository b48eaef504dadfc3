"""Inception v3 (Szegedy et al. 2016), whose 2,048 pooled features are the space that FID and KID measure in.

Two sets of weights fit it. `standard` is the TensorFlow model of 2015 that published FIDs use;
`torchvision` is a later training of the same layers, whose distances are on another scale. The layers carry
the names that both files give them.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Kernel = int | tuple[int, int]
ROW7, COLUMN7, ROW3, COLUMN3 = (1, 7), (7, 1), (1, 3), (3, 1)


class Unit(nn.Module):
    """Convolution, batch norm, ReLU. It keeps the size, unless it has a stride or is told not to pad."""

    def __init__(self, c_in: int, c_out: int, kernel: Kernel = 1, stride: int = 1, pad: bool = True) -> None:
        super().__init__()
        self.conv = nn.Conv2d(c_in, c_out, kernel, stride, "same" if pad and stride == 1 else 0, bias=False)
        self.bn = nn.BatchNorm2d(c_out, eps=1e-3)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.bn(self.conv(x)), inplace=True)


def fold_norms(network: nn.Module) -> nn.Module:
    """With its statistics fixed, a batch norm is a scale and a shift, which the convolution can do for free."""
    for unit in [layer for layer in network.eval().modules() if isinstance(layer, Unit)]:
        unit.conv = nn.utils.fuse_conv_bn_eval(unit.conv, unit.bn)
        unit.add_module("bn", nn.Identity())
    return network


class Mixed35(nn.Module):
    """Four branches side by side on the 35 x 35 grid."""

    def __init__(self, c_in: int, c_pool: int, pool: nn.Module) -> None:
        super().__init__()
        self.branch1x1 = Unit(c_in, 64)
        self.branch5x5_1, self.branch5x5_2 = Unit(c_in, 48), Unit(48, 64, 5)
        self.branch3x3dbl_1, self.branch3x3dbl_2, self.branch3x3dbl_3 = Unit(c_in, 64), Unit(64, 96, 3), Unit(96, 96, 3)
        self.pool, self.branch_pool = pool, Unit(c_in, c_pool)

    def forward(self, x: Tensor) -> Tensor:
        single = self.branch5x5_2(self.branch5x5_1(x))
        double = self.branch3x3dbl_3(self.branch3x3dbl_2(self.branch3x3dbl_1(x)))
        return torch.cat([self.branch1x1(x), single, double, self.branch_pool(self.pool(x))], dim=1)


class Reduce35(nn.Module):
    """From 35 x 35 to 17 x 17."""

    def __init__(self) -> None:
        super().__init__()
        self.branch3x3 = Unit(288, 384, 3, stride=2)
        self.branch3x3dbl_1, self.branch3x3dbl_2 = Unit(288, 64), Unit(64, 96, 3)
        self.branch3x3dbl_3 = Unit(96, 96, 3, stride=2)

    def forward(self, x: Tensor) -> Tensor:
        double = self.branch3x3dbl_3(self.branch3x3dbl_2(self.branch3x3dbl_1(x)))
        return torch.cat([self.branch3x3(x), double, F.max_pool2d(x, 3, 2)], dim=1)


class Mixed17(nn.Module):
    """On the 17 x 17 grid, each 7 x 7 convolution is split into a row and a column."""

    def __init__(self, c: int, pool: nn.Module) -> None:
        super().__init__()
        self.branch1x1 = Unit(768, 192)
        self.branch7x7_1, self.branch7x7_2, self.branch7x7_3 = Unit(768, c), Unit(c, c, ROW7), Unit(c, 192, COLUMN7)
        self.branch7x7dbl_1 = Unit(768, c)
        self.branch7x7dbl_2, self.branch7x7dbl_3 = Unit(c, c, COLUMN7), Unit(c, c, ROW7)
        self.branch7x7dbl_4, self.branch7x7dbl_5 = Unit(c, c, COLUMN7), Unit(c, 192, ROW7)
        self.pool, self.branch_pool = pool, Unit(768, 192)

    def forward(self, x: Tensor) -> Tensor:
        single = self.branch7x7_3(self.branch7x7_2(self.branch7x7_1(x)))
        double = self.branch7x7dbl_3(self.branch7x7dbl_2(self.branch7x7dbl_1(x)))
        double = self.branch7x7dbl_5(self.branch7x7dbl_4(double))
        return torch.cat([self.branch1x1(x), single, double, self.branch_pool(self.pool(x))], dim=1)


class Reduce17(nn.Module):
    """From 17 x 17 to 8 x 8."""

    def __init__(self) -> None:
        super().__init__()
        self.branch3x3_1, self.branch3x3_2 = Unit(768, 192), Unit(192, 320, 3, stride=2)
        self.branch7x7x3_1, self.branch7x7x3_2 = Unit(768, 192), Unit(192, 192, ROW7)
        self.branch7x7x3_3, self.branch7x7x3_4 = Unit(192, 192, COLUMN7), Unit(192, 192, 3, stride=2)

    def forward(self, x: Tensor) -> Tensor:
        wide = self.branch7x7x3_4(self.branch7x7x3_3(self.branch7x7x3_2(self.branch7x7x3_1(x))))
        return torch.cat([self.branch3x3_2(self.branch3x3_1(x)), wide, F.max_pool2d(x, 3, 2)], dim=1)


class Mixed8(nn.Module):
    """On the 8 x 8 grid, two branches end in a row and a column side by side."""

    def __init__(self, c_in: int, pool: nn.Module) -> None:
        super().__init__()
        self.branch1x1 = Unit(c_in, 320)
        self.branch3x3_1 = Unit(c_in, 384)
        self.branch3x3_2a, self.branch3x3_2b = Unit(384, 384, ROW3), Unit(384, 384, COLUMN3)
        self.branch3x3dbl_1, self.branch3x3dbl_2 = Unit(c_in, 448), Unit(448, 384, 3)
        self.branch3x3dbl_3a, self.branch3x3dbl_3b = Unit(384, 384, ROW3), Unit(384, 384, COLUMN3)
        self.pool, self.branch_pool = pool, Unit(c_in, 192)

    def forward(self, x: Tensor) -> Tensor:
        a, b = self.branch3x3_1(x), self.branch3x3dbl_2(self.branch3x3dbl_1(x))
        forks = [self.branch3x3_2a(a), self.branch3x3_2b(a), self.branch3x3dbl_3a(b), self.branch3x3dbl_3b(b)]
        return torch.cat([self.branch1x1(x), *forks, self.branch_pool(self.pool(x))], dim=1)


class Inception(nn.Module):
    """RGB images (B, 3, H, W) in [-1, 1] to features (B, 2048)."""

    def __init__(self, standard: bool) -> None:
        super().__init__()
        # The 2015 model differs in its pools: averages leave the padding out, and the very last is a maximum.
        pool = nn.AvgPool2d(3, 1, 1, count_include_pad=not standard)
        last_pool = nn.MaxPool2d(3, 1, 1) if standard else pool
        self.Conv2d_1a_3x3 = Unit(3, 32, 3, stride=2)
        self.Conv2d_2a_3x3 = Unit(32, 32, 3, pad=False)
        self.Conv2d_2b_3x3 = Unit(32, 64, 3)
        self.pool_2 = nn.MaxPool2d(3, 2)
        self.Conv2d_3b_1x1 = Unit(64, 80)
        self.Conv2d_4a_3x3 = Unit(80, 192, 3, pad=False)
        self.pool_4 = nn.MaxPool2d(3, 2)
        self.Mixed_5b = Mixed35(192, 32, pool)
        self.Mixed_5c = Mixed35(256, 64, pool)
        self.Mixed_5d = Mixed35(288, 64, pool)
        self.Mixed_6a = Reduce35()
        self.Mixed_6b = Mixed17(128, pool)
        self.Mixed_6c = Mixed17(160, pool)
        self.Mixed_6d = Mixed17(160, pool)
        self.Mixed_6e = Mixed17(192, pool)
        self.Mixed_7a = Reduce17()
        self.Mixed_7b = Mixed8(1280, pool)
        self.Mixed_7c = Mixed8(2048, last_pool)

    def forward(self, x: Tensor) -> Tensor:
        x = F.interpolate(x, (299, 299), mode="bilinear")  # without antialiasing, as pytorch-fid resizes
        x = x.contiguous(memory_format=torch.channels_last)  # the faster layout for these convolutions
        for layer in self.children():
            x = layer(x)
        return x.mean(dim=(2, 3))
