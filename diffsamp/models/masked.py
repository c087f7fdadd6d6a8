"""A model whose samples must have known values in some places."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from diffsamp.models.base import Call, Model, per_row
from diffsamp.models.conditioning import Conditioning
from diffsamp.schedules.predictions import to_denoised

DAMPING = 0.02  # keeps a correction below 1/(2·√this) times the miss that it answers


class Masked(Model):
    """Estimates the data, given the known values too.

    A denoiser's Jacobian is the covariance of the data given its input, up to a factor. So one backward pass
    shows how the free entries should move, to go with a move of the known ones to their values. A model that
    gives no gradients is only told the known values, which is plain replacement.
    """

    def __init__(self, inner: Model, known: Tensor, mask: Tensor, gradients: bool = True):
        super().__init__(inner.schedule, "sample")
        self.inner, self.gradients = inner, gradients
        for name in ("shape", "device", "guidance", "guidance_rescale", "rows_per_sample"):
            setattr(self, name, getattr(inner, name))
        self.conditioning = {"inner": inner.conditioning, "known": inner.encode(known), "mask": mask}

    def sources(self) -> list[Any]:
        return self.inner.sources()

    def default_rows(self, *arguments: Any, **options: Any) -> int:
        rows = self.inner.default_rows(*arguments, **options)
        return max(self.rows_per_sample, rows // 8)  # a backward pass keeps every activation

    def decode(self, samples: Tensor) -> Tensor:
        return self.inner.decode(samples)

    def undecoded(self) -> "Masked":
        model = super().undecoded()
        model.inner = self.inner.undecoded()
        return model

    def __call__(self, x: Tensor, time: Tensor, conditioning: Conditioning) -> Tensor:
        call = partial(self.inner, conditioning=conditioning["inner"])
        known, mask = conditioning["known"].to(x.dtype), conditioning["mask"]
        if self.gradients:
            try:
                return self._corrected(call, x, time, known, mask)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:  # autograd cannot follow this model; any other fault comes up again below
                self.gradients = False
        return known.where(mask, self._denoised(call, x, time))

    def _corrected(self, call: Call, x: Tensor, time: Tensor, known: Tensor, mask: Tensor) -> Tensor:
        outer = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.enable_grad():
            x = x if outer and x.requires_grad else x.detach().clone().requires_grad_()
            denoised = self._denoised(call, x, time.clone())
            if not denoised.requires_grad:
                return known.where(mask, denoised)
            miss = (known - denoised).where(mask.clone(), 0)
            (move,) = torch.autograd.grad(denoised, x, miss, create_graph=outer)
        # The length of the move that leaves the least miss.
        along, within, whole = (_dot(move, other) for other in (miss, move.where(mask, 0), move))
        length = (along / (within + DAMPING * whole).clamp(min=1e-30)).clamp(min=0)
        return known.where(mask, denoised + length * move)

    def _denoised(self, call: Call, x: Tensor, time: Tensor) -> Tensor:
        sigma = per_row(self.schedule.sigma(time), x)
        output = call(x.clone(), time.clone()).to(x.dtype)
        if not output.requires_grad:  # or the conversion alone would pass for the model's gradient
            x = x.detach()
        return to_denoised(self.inner.prediction, x, output, sigma, self.schedule.alpha(sigma))


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return per_row((first * second).reshape(len(first), -1).sum(1), first)
