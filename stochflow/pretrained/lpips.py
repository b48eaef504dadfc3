"""LPIPS (Zhang et al. 2018): how different do two images look?

Both pass through VGG16. At five depths, each position's features are scaled to unit length, and their squared
differences are summed with weights that were fitted to people's judgements. It is version 0.1 with VGG, as in latent
diffusion's loss; AlexNet's variant gives other numbers.
"""

import torch
from torch import Tensor, nn

STAGES = [(64, 2), (128, 2), (256, 3), (512, 3), (512, 3)]  # VGG16's width and convolutions between two pools
SHIFT, SCALE = (-0.030, -0.088, -0.188), (0.458, 0.448, 0.450)  # ImageNet's statistics, for images in [-1, 1]


class LPIPS(nn.Module):
    """Two batches of RGB images in [-1, 1], at least 16 x 16 px, to distances (B,)."""

    shift: Tensor
    scale: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.taps: list[int] = []
        self.features, c_in = nn.Sequential(), 3  # numbered as in the published VGG16
        for width, depth in STAGES:
            if self.taps:
                self.features.append(nn.MaxPool2d(2))
            for _ in range(depth):
                self.features += nn.Sequential(nn.Conv2d(c_in, width, 3, padding=1), nn.ReLU())
                c_in = width
            self.taps.append(len(self.features))
        self.weights = nn.ModuleList(nn.Conv2d(width, 1, 1, bias=False) for width, _ in STAGES)
        self.register_buffer("shift", torch.tensor(SHIFT)[:, None, None], persistent=False)
        self.register_buffer("scale", torch.tensor(SCALE)[:, None, None], persistent=False)
        self.requires_grad_(False)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        x, y, distances = (x - self.shift) / self.scale, (y - self.shift) / self.scale, []
        for start, end, weigh in zip([0, *self.taps], self.taps, self.weights, strict=False):
            x, y = self.features[start:end](x), self.features[start:end](y)
            distances.append(weigh((unit(x) - unit(y)).square()).float().mean(dim=(1, 2, 3)))
        return torch.stack(distances).sum(dim=0)


def unit(features: Tensor) -> Tensor:
    return features / (features.norm(dim=1, keepdim=True) + 1e-10)
