"""Samples as pictures."""

import math
from pathlib import Path

import numpy as np
from einops import rearrange
from PIL import Image


def is_image(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[0] in (1, 3, 4)


def to_pixels(samples: np.ndarray) -> np.ndarray:
    """Values on [−1, 1] as bytes."""
    return np.rint((samples.clip(-1, 1) + 1) * 127.5).astype(np.uint8)


def grid_image(pixels: np.ndarray, columns: int | None = None) -> Image.Image:
    """Images (count, channel, height, width), in bytes, side by side."""
    columns = columns or math.isqrt(len(pixels) - 1) + 1
    padded = np.pad(pixels, [(0, -len(pixels) % columns), (0, 0), (0, 0), (0, 0)])
    grid = rearrange(padded, "(row column) c h w -> (row h) (column w) c", column=columns)
    return Image.fromarray(grid[..., 0] if grid.shape[-1] == 1 else grid)


def plot_points(points: np.ndarray, path: Path) -> None:
    """The first two coordinates of (count, size) points, or a histogram of the only one."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5, 5), dpi=120, layout="constrained")
    axes = figure.subplots()
    if points.shape[1] == 1:
        axes.hist(points[:, 0], bins=100)
    else:
        axes.plot(points[:, 0], points[:, 1], ".", markersize=2, alpha=0.5)
        axes.set_aspect("equal", adjustable="datalim")
    axes.set_title(f"{len(points):,} samples")
    figure.savefig(path)
