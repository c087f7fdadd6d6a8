"""What each kind of model output means. Every conversion is linear in the input and the output."""

from torch import Tensor

from diffsamp.schedules import PURE_NOISE, NoiseSchedule
from diffsamp.support.errors import check_choice

PREDICTIONS = ("epsilon", "sample", "v", "score", "flow")

Weights = tuple[Tensor | float, Tensor | float]


def conversions(prediction: str, sigma: Tensor, alpha: Tensor) -> tuple[Weights, Weights]:
    """Weights on (input, output) that give the denoised data, and those that give the noise.

    The input is alpha·(data + sigma·noise). No entry is a difference, so all are stable in float32.
    """
    spread = alpha * sigma
    match prediction:
        case "epsilon":
            return (1 / alpha, -sigma), (0.0, 1.0)
        case "score":
            return (1 / alpha, sigma * spread), (0.0, -spread)
        case "sample":
            return (0.0, 1.0), (1 / spread, -1 / sigma)
        case "v":  # (noise − σ·data) / √(1+σ²)
            cosine = (1 + sigma**2).rsqrt()
            return (cosine**2 / alpha, -sigma * cosine), (sigma * cosine**2 / alpha, cosine)
        case "flow":  # noise − data
            total, time = alpha + spread, sigma / (1 + sigma)
            return (1 / total, -time), (1 / total, 1 / (1 + sigma))
    raise ValueError(f"unknown prediction {prediction!r}")


def to_denoised(prediction: str, x: Tensor, output: Tensor, sigma: Tensor, alpha: Tensor) -> Tensor:
    """The estimate of the data, from a model's input and output."""
    from_input, from_output = conversions(prediction, sigma, alpha)[0]
    return from_input * x + from_output * output


def convert(prediction: str, wanted: str, x: Tensor, output: Tensor, sigma: Tensor, alpha: Tensor) -> Tensor:
    """`output`, as a model of the `wanted` prediction would give it."""
    if prediction == wanted:
        return output
    data, noise = (a * x + b * output for a, b in conversions(prediction, sigma, alpha))
    return {
        "sample": data,
        "epsilon": noise,
        "score": -noise / (alpha * sigma),
        "v": (noise - sigma * data) * (1 + sigma**2).rsqrt(),
        "flow": noise - data,
    }[wanted]


def check_prediction(prediction: str, schedule: NoiseSchedule) -> None:
    check_choice("prediction", prediction, PREDICTIONS)
    if prediction in ("epsilon", "score") and schedule.sigma_max >= PURE_NOISE:
        raise ValueError(
            f"{prediction} prediction says nothing about the data at zero signal-to-noise ratio (zero "
            "terminal SNR), where this schedule starts; such a model must predict v, flow or sample"
        )


def prediction_from_config(prediction_type: str | None, schedule: NoiseSchedule) -> str:
    """Our name for a diffusers `prediction_type`."""
    if prediction_type is None:
        return "flow" if schedule.kind == "flow" else "epsilon"
    names = {"epsilon": "epsilon", "sample": "sample", "v_prediction": "v", "flow_prediction": "flow"}
    check_choice("prediction_type", prediction_type, names)
    return names[prediction_type]
