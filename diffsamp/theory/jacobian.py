"""The operator norm of τ∇s at given points.

Jiao & Li's τ∇s, on the variance-preserving scale, is the same matrix as σ²∇s on ours.
"""

import torch
from torch import Tensor

from diffsamp.models.analytic import Analytic
from diffsamp.models.base import Model
from diffsamp.models.conditioning import placed
from diffsamp.models.modes import evaluating
from diffsamp.support.devices import true_float32
from diffsamp.support.errors import ModelOutputError, check_integer, check_positive
from diffsamp.support.seeds import randn

ITERATIONS = 8
ELEMENTS_A_CALL = 2**15  # a backward pass keeps every activation, so calls are smaller than in sampling


def jacobian_norm(
    model: Model,
    x: Tensor,
    sigma: float,
    *,
    iterations: int = ITERATIONS,
    gradients: bool | None = None,
    max_rows: int | None = None,
    seed: int = 0,
) -> Tensor:
    """‖τ∇s‖ from below, by Lanczos iteration, for each row of x = data + σ·noise.

    Args:
        iterations: each costs a model call, and with gradients a backward pass.
        gradients: False takes finite differences alone. By default, gradients where the model has them.
        max_rows: points in one call of the model; bounds memory.
    """
    x = as_points(model, x)
    level = model.schedule.snap(x.new_tensor(check_positive("sigma", sigma)))
    iterations = min(check_integer("iterations", iterations, 1, 1000), x[0].numel())
    rows = (
        max(1, ELEMENTS_A_CALL // x[0].numel()) if max_rows is None else check_integer("max_rows", max_rows)
    )
    # TF32 convolutions would round a finite difference away.
    with torch.inference_mode(False), torch.no_grad(), true_float32(), evaluating(model.sources()):
        x, level, starts = x.clone(), level.clone(), randn(x.shape, seed, device=x.device).to(x.dtype)
        gradients = _has_gradients(model, x, level) if gradients is None else gradients
        return torch.cat(
            [
                _lanczos(model.for_rows(part), x[part], level, starts[part], iterations, gradients)
                for part in torch.arange(len(x)).split(rows)
            ]
        )


def as_points(model: Model, x: Tensor) -> Tensor:
    """`x` on the model's device, in float64 where the model is known to take it."""
    if not (isinstance(x, Tensor) and x.ndim and x.numel() and x.is_floating_point() and x.isfinite().all()):
        raise ValueError("the points must be a tensor of finite floating-point numbers, shaped (count, ...)")
    if model.shape not in (None, x.shape[1:]):
        raise ValueError(f"this model's samples have shape {model.shape}, got {tuple(x.shape[1:])}")
    wide = isinstance(model, Analytic) or x.dtype == torch.float64
    return x.detach().to(model.device, torch.float64 if wide else torch.float32).contiguous()


@torch.enable_grad()
def _has_gradients(model: Model, x: Tensor, sigma: Tensor) -> bool:
    """Asks the predictor itself: its score depends on x even where the predictor is detached."""
    model, schedule = model.for_rows(torch.arange(1)), model.schedule
    point = (schedule.alpha(sigma) * x[:1]).requires_grad_()
    try:
        torch.autograd.grad(
            model(point, schedule.seen_time(sigma[None]), placed(model.conditioning, x.device)).sum(), point
        )
    except RuntimeError:
        return False
    return True


def _lanczos(
    model: Model, x: Tensor, sigma: Tensor, start: Tensor, iterations: int, gradients: bool
) -> Tensor:
    """The norm of A = τ∇s on a Krylov space, and so a lower bound whatever the directions.

    A network's A is not symmetric, so with gradients the space is that of AAᵀ: exact products with Aᵀ
    give the norm, and finite differences only steer. Without gradients it is that of A.
    """

    def field(points: Tensor) -> Tensor:
        return sigma**2 * model.score(points.view(x.shape), sigma).reshape(points.shape)

    flat = x.reshape(len(x), -1).requires_grad_(gradients)
    with torch.set_grad_enabled(gradients):
        centre = field(flat)
    # This step balances rounding against curvature.
    rounding = torch.finfo(model.input_dtype or x.dtype).eps * (flat.norm(dim=1, keepdim=True) + sigma)
    step = 2 * (rounding * sigma).sqrt()

    def difference(direction: Tensor) -> Tensor:
        return (field(flat + step * torch.nn.functional.normalize(direction, eps=1e-30)) - centre) / step

    def transposed(direction: Tensor) -> Tensor:
        return torch.autograd.grad(centre, flat, direction, retain_graph=True)[0]

    basis: list[Tensor] = []
    images: list[Tensor] = []
    for _ in range(iterations):
        proposal = (
            start.view(flat.shape) if not images else difference(images[-1]) if gradients else images[-1]
        )
        # QR finds a new direction even where the space is exhausted, as it is at once for A = −I.
        basis.append(torch.linalg.qr(torch.stack([*basis, proposal], -1)).Q[..., -1].contiguous())
        images.append((transposed if gradients else difference)(basis[-1]))
    products = torch.stack(images, -1)
    if not products.isfinite().all():
        raise ModelOutputError(f"the model's derivative at σ = {float(sigma):.4g} contains NaN or infinity")
    return torch.linalg.matrix_norm(products, 2)
