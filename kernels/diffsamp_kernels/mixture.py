"""The denoiser and score of a mixture of isotropic Gaussians."""

import torch
from torch import Tensor


def mixture_estimates(
    x: Tensor, sigma: Tensor, log_weights: Tensor, means: Tensor, variances: Tensor
) -> tuple[Tensor, Tensor]:
    """E[data | x] and ∇ log p(x), for x (B, E), σ (B,) and H components with means (H, E)."""
    noise = sigma[:, None] ** 2
    spread = variances + noise
    # Expanding the square would cancel at small σ.
    distances = torch.cdist(x, means, compute_mode="donot_use_mm_for_euclid_dist").square()
    posterior = (log_weights - 0.5 * (x.shape[1] * spread.log() + distances / spread)).softmax(1)
    pull = posterior / spread
    denoised = (pull * variances).sum(1, keepdim=True) * x + (pull * noise) @ means
    strength = pull.sum(1, keepdim=True)
    return denoised, strength * ((pull / strength) @ means - x)
