"""A calibration's report as a picture: each sampler's errors, beside a few of its samples."""

import os
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from torch import Tensor

from diffsamp.calibration.report import interval
from diffsamp.support.files import replacing

SHOWN = 6


class Outcome(NamedTuple):
    errors: Tensor
    samples: Tensor  # the first few


def _side_by_side(samples: Tensor) -> np.ndarray:
    """The first three channels, or the only one; of a video, the first frame."""
    planes = samples.reshape(*samples.shape[:2], -1, *samples.shape[-2:])[:, :, 0]
    planes = planes[:, :3] if planes.shape[1] >= 3 else planes[:, :1].expand(-1, 3, -1, -1)
    return np.concatenate(planes.movedim(1, -1).numpy(), 1)


def draw(outcomes: Mapping[str, Outcome], teacher: Tensor, title: str, path: str | os.PathLike[str]) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator

    pictures, rows = teacher.ndim > 3, len(outcomes) + 1
    figure = Figure(figsize=(6 + 5 * pictures, 1 + 0.9 * rows), dpi=110, layout="constrained")
    grid = figure.add_gridspec(rows, 1 + pictures)
    axes = figure.add_subplot(grid[1:, 0])
    for place, (errors, _) in enumerate(outcomes.values()):
        mean, low, high = interval(errors).values()
        axes.plot(errors, place + np.linspace(-0.25, 0.25, len(errors)), ".", markersize=3, alpha=0.4)
        axes.errorbar(mean, place, xerr=[[mean - low], [high - mean]], fmt="ko", capsize=4)
    axes.set(
        xscale="log",
        xlabel="RMS distance from the teacher: each sample, and the mean",
        ylim=(rows - 1.5, -0.5),
    )
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 3)), major_formatter="{x:g}", minor_formatter="")
    axes.set_yticks(range(len(outcomes)), list(outcomes))
    if pictures:
        low, high = np.quantile(_side_by_side(teacher), [0.005, 0.995])
        for place, (name, samples) in enumerate(
            [("teacher", teacher), *((n, o.samples) for n, o in outcomes.items())]
        ):
            strip = figure.add_subplot(
                grid[place, 1], xticks=[], yticks=[], ylabel=name.replace(" or ", " or\n")
            )
            strip.imshow(((_side_by_side(samples) - low) / (high - low or 1)).clip(0, 1))
    figure.suptitle(title)
    with replacing(path) as temporary:
        figure.savefig(temporary)
