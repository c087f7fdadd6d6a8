"""CSDI (Tashiro, Song, Song and Ermon, 2021), which fills in clinical time series. It has 50 timesteps."""

from pathlib import Path

import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from safetensors.torch import load_file
from torch import Tensor, nn

from diffsamp.models.base import per_row
from diffsamp.models.network import Network, wrap
from diffsamp.schedules import NoiseSchedule
from diffsamp.support.seeds import randn

SCHEDULE = NoiseSchedule.from_config(
    {"num_train_timesteps": 50, "beta_schedule": "scaled_linear", "beta_start": 1e-4, "beta_end": 0.5}
)
FEATURES, HOURS, WIDTH, EMBEDDING, FEATURE_EMBEDDING, LAYERS = 35, 48, 64, 128, 16, 4
RECORDS = 256


def _encoder() -> nn.Module:
    layer = nn.TransformerEncoderLayer(WIDTH, 8, WIDTH, activation="gelu", batch_first=True)
    return nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)


# Attributes have the names that they have in the authors' checkpoint.
class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.diffusion_projection = nn.Linear(EMBEDDING, WIDTH)
        self.time_layer, self.feature_layer = _encoder(), _encoder()
        self.cond_projection = nn.Linear(EMBEDDING + FEATURE_EMBEDDING + 1, 2 * WIDTH)
        self.mid_projection, self.output_projection = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, 2 * WIDTH)

    def forward(self, hidden: Tensor, step: Tensor, side: Tensor) -> tuple[Tensor, ...]:
        """The residual and the skip. Tensors are (record, feature, hour, channel)."""
        mixed = self.time_layer((hidden + self.diffusion_projection(step)).flatten(0, 1))
        mixed = self.feature_layer(rearrange(mixed, "(r f) h c -> (r h) f c", f=FEATURES))
        mixed = self.mid_projection(rearrange(mixed, "(r h) f c -> r f h c", h=HOURS))
        gate, value = (mixed + self.cond_projection(side)).chunk(2, -1)
        return self.output_projection(gate.sigmoid() * value.tanh()).chunk(2, -1)


class Imputer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed_layer = nn.Embedding(FEATURES, FEATURE_EMBEDDING)
        self.diffusion_embedding = nn.ModuleDict(
            {f"projection{i}": nn.Linear(EMBEDDING, EMBEDDING) for i in (1, 2)}
        )
        self.input_projection = nn.Linear(2, WIDTH)
        self.residual_layers = nn.ModuleList(Layer() for _ in range(LAYERS))
        self.output_projection1, self.output_projection2 = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1)

    def _side(self, known: Tensor) -> Tensor:
        rates = 1e-4 ** (torch.arange(0, EMBEDDING, 2, device=known.device) / EMBEDDING)
        angles = torch.outer(torch.arange(HOURS).to(rates), rates)
        hours = repeat([angles.sin(), angles.cos()], "s h c -> r f h (c s)", r=len(known), f=FEATURES)
        features = repeat(self.embed_layer.weight, "f c -> r f h c", r=len(known), h=HOURS)
        return torch.cat([hours, features, known[..., None]], -1)

    def forward(self, x: Tensor, time: Tensor, values: Tensor, known: Tensor) -> Tensor:
        # The rates reach 10,000 radians a step, so their rounding must be the authors'.
        angles = time[:, None, None, None] * 10.0 ** (torch.arange(64) / 63 * 4.0).to(x.device)
        step = torch.cat([angles.sin(), angles.cos()], -1)
        for projection in self.diffusion_embedding.values():
            step = F.silu(projection(step))
        hidden = self.input_projection(torch.stack([known * values, (1 - known) * x], -1)).relu()
        side, skips = self._side(known), torch.zeros_like(hidden)
        for layer in self.residual_layers:
            residual, skip = layer(hidden, step, side)
            hidden, skips = (hidden + residual) / 2**0.5, skips + skip / LAYERS**0.5
        noise = self.output_projection2(self.output_projection1(skips).relu()).squeeze(-1)
        # Known entries are no part of the sample, so they are sent to zero.
        sigma = per_row(SCHEDULE.sigma(time), x)
        return torch.where(known > 0, x / (sigma * SCHEDULE.alpha(sigma)), noise)


def imputer(path: Path) -> Network:
    """On made-up records: slow random curves, of which a fifth is known."""
    network = Imputer().eval().requires_grad_(False)
    weights = {name.removeprefix("diffmodel."): value for name, value in load_file(path).items()}
    network.load_state_dict({name: v.squeeze(2) if v.ndim == 3 else v for name, v in weights.items()})
    conditioning = {
        "values": F.interpolate(0.7 * randn((RECORDS, FEATURES, 4), 1), HOURS, mode="linear"),
        "known": (torch.special.ndtr(randn((RECORDS, FEATURES, HOURS), 2)) < 0.2).float(),
    }
    return wrap(network, SCHEDULE, shape=(FEATURES, HOURS), conditioning=conditioning, integer_timesteps=True)
