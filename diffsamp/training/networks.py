"""The networks that `train` fits. Checkpoints store only their sizes, so a change needs a new format version.

Each takes (x, time in [0, 1], class_labels). The label after the last class stands for no class.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffsamp.models.checkpoints import ImageUNet

# Of the time embedding, in radians. The usual 1,000 would leave a briefly trained network rough in time.
TOP_FREQUENCY = 32
FREQUENCIES = 16
BLOCKS = 3


class VectorMLP(nn.Module):
    def __init__(self, size: int, width: int, classes: int):
        super().__init__()
        self.time = nn.Sequential(nn.Linear(2 * FREQUENCIES, width), nn.SiLU())
        self.label = nn.Embedding(classes + 1, width) if classes else None
        self.first, self.last = nn.Linear(size, width), nn.Linear(width, size)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))
            for _ in range(BLOCKS)
        )
        # The output is largely a multiple of the input, which need not fit through the hidden layers.
        self.gate = nn.Linear(width, size)

    def forward(self, x: Tensor, time: Tensor, class_labels: Tensor | None = None) -> Tensor:
        angles = time[:, None] * torch.logspace(0, 1, FREQUENCIES, TOP_FREQUENCY, device=x.device)
        context = self.time(torch.cat([angles.cos(), angles.sin()], 1).to(x.dtype))
        if self.label is not None:
            context = context + self.label(class_labels)
        hidden = self.first(x)
        for block in self.blocks:
            hidden = hidden + block(hidden + context)
        return self.last(hidden) + self.gate(context) * x


class PatchUNet(ImageUNet):
    """A diffusers UNet on 2×2 patches, which quarter its cost. It takes images of any size."""

    def __init__(self, shape: tuple[int, ...], width: int, classes: int):
        from diffusers import UNet2DModel

        # Down to at most 8×8 patches, where the middle block attends.
        levels = max(1, (max(shape[1:]) - 1).bit_length() - 3)
        unet = UNet2DModel(
            in_channels=4 * shape[0],
            out_channels=4 * shape[0],
            block_out_channels=[width * min(2**level, 4) for level in range(levels)],
            down_block_types=["DownBlock2D"] * levels,
            up_block_types=["UpBlock2D"] * levels,
            layers_per_block=1,
            norm_num_groups=8,
            attention_head_dim=None,
            num_class_embeds=classes + 1 if classes else None,
        )
        super().__init__(unet)
        self.multiple = 2**levels

    def forward(self, x: Tensor, time: Tensor, class_labels: Tensor | None = None) -> Tensor:
        height, width = x.shape[-2:]
        patches = F.pixel_unshuffle(F.pad(x, (0, -width % self.multiple, 0, -height % self.multiple)), 2)
        output = super().forward(patches, TOP_FREQUENCY * time, class_labels)
        return F.pixel_shuffle(output, 2)[..., :height, :width].contiguous()


def make_network(shape: tuple[int, ...], width: int, classes: int, seed: int = 0) -> nn.Module:
    """A new network on the CPU. The global generator is left as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return VectorMLP(shape[0], width, classes) if len(shape) == 1 else PatchUNet(shape, width, classes)
