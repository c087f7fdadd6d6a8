"""Calibration of a ComfyUI model. It runs inside a sampling call, where the model is loaded and guided."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from diffsamp.calibration import Use, costs_of, fit_plans
from diffsamp.calibration.matching import EulerMatch
from diffsamp.comfyui.sampling import auto_sigmas, trained_schedule
from diffsamp.models.base import Model, per_row
from diffsamp.models.conditioning import Conditioning
from diffsamp.plans import TablePlan
from diffsamp.schedules import NoiseSchedule


class Denoiser(Model):
    """ComfyUI's guided denoiser, whose every call has one level and a row for each of its prompts."""

    def __init__(
        self, call: Callable[[Tensor, Tensor], Tensor], like: Tensor, schedule: NoiseSchedule, cfg: float
    ):
        super().__init__(schedule, "sample")
        self._call, self._batch, self.shape, self.device = call, len(like), tuple(like.shape[1:]), like.device
        self.guidance, self.rows_per_sample = cfg, 1 if cfg == 1 else 2
        self.conditioning = {"prompt": torch.arange(len(like))}

    def sources(self) -> list[Any]:
        return []

    def __call__(self, x: Tensor, time: Tensor, conditioning: Conditioning) -> Tensor:
        if self.schedule.kind != "flow":
            time = self.schedule.sigma(time)
            x = x / per_row(self.schedule.alpha(time), x)
        waiting: dict[float, list[list[int]]] = {}
        for row, (level, prompt) in enumerate(
            zip(time.tolist(), conditioning["prompt"].expand(len(x)).tolist(), strict=True)
        ):
            waiting.setdefault(level, [[] for _ in range(self._batch)])[prompt].append(row)
        output = torch.empty_like(x)
        for level, queues in waiting.items():
            for turn in range(max(map(len, queues))):
                places = [place for place, queue in enumerate(queues) if turn < len(queue)]
                rows, batch = (
                    [queues[place][turn] for place in places],
                    x.new_zeros(self._batch, *x.shape[1:]),
                )
                batch[places] = x[rows]
                output[rows] = self._call(batch, x.new_full((self._batch,), level))[places].to(x)
        return output


def calibrated(
    model: Any,
    positive: Any,
    negative: Any,
    latent_image: dict[str, Tensor],
    cfg: float,
    steps: int,
    budget: int,
    img2img: bool = False,
    match_sigmas: Tensor | None = None,
) -> TablePlan:
    from comfy import model_management, samplers
    from comfy.sample import fix_empty_latent_channels
    from comfy.utils import ProgressBar

    sampling, plans = model.get_model_object("model_sampling"), list[TablePlan]()
    schedule, bar = trained_schedule(sampling), ProgressBar(budget)
    latent = fix_empty_latent_channels(model, torch.zeros_like(latent_image["samples"][:1]))
    latent = torch.cat([latent] * max(len(text) for text, _ in positive if text is not None))

    def work(denoise: Any, x: Tensor, sigmas: Tensor, extra_args: dict[str, Any], **unused: Any) -> Tensor:
        def call(x: Tensor, sigma: Tensor) -> Tensor:
            model_management.throw_exception_if_processing_interrupted()
            bar.update(len(x) * target.rows_per_sample)
            return denoise(x, sigma, **extra_args)

        target, match = Denoiser(call, x, schedule, cfg), None
        if match_sigmas is not None:
            levels = match_sigmas.cpu().double()
            match = EulerMatch(
                target, (schedule.sigma(levels) if schedule.kind == "flow" else levels).numpy(), steps
            )
        uses = [Use(target, tuple(x.shape[1:]), match)]
        plans.extend(fit_plans(uses, [costs_of(uses, steps, 1, False, img2img)], budget, announces=True))
        return x

    sigmas = auto_sigmas(sampling, steps) if match_sigmas is None else match_sigmas
    conditions = positive, negative, cfg, model.load_device
    samplers.sample(model, latent, *conditions, samplers.KSAMPLER(work), sigmas, latent_image=latent, seed=0)
    return plans[0]
