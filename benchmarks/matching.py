"""Plans that follow a user's run, on a policy and on a distilled flow: python benchmarks/matching.py."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from diffusers import DDIMScheduler, FlowMatchEulerDiscreteScheduler
from torch import Tensor, nn

import diffsamp as ds
from diffsamp.bench.suite import flows, policy
from diffsamp.bench.suite.recipes import trained
from diffsamp.calibration import Teacher
from diffsamp.calibration.matching import SchedulerMatch
from diffsamp.evaluation.metrics import errors, mean_interval
from diffsamp.evaluation.testbed import SEED
from diffsamp.models.network import Network
from diffsamp.support.devices import HOST
from diffsamp.support.tables import markdown_table, with_interval

COUNT, DISTILLED_STEPS, TRAJECTORIES = 2048, 8, 20_000


def distilled(scheduler: Any) -> Network:
    """The suite's flow, taught to cross each of the scheduler's steps in one call."""
    first: Any = flows.flow()
    times = first.with_timesteps(scheduler, DISTILLED_STEPS).sigmas

    def make_loss() -> Callable[[nn.Module], Tensor]:
        teacher = Teacher(first, TRAJECTORIES, seed=1)
        inner = [(1 - time) * teacher.state(time / (1 - time)) for time in times[1:-1].tolist()]
        paths = torch.stack([teacher.noise, *inner, teacher.samples])
        velocities = paths.diff(dim=0) / times.diff()[:, None, None]

        def loss(network: nn.Module) -> Tensor:
            step, row = (torch.randint(size, (flows.BATCH,)) for size in (DISTILLED_STEPS, TRAJECTORIES))
            return nn.functional.mse_loss(network(paths[step, row], times[step]), velocities[step, row])

        return loss

    network = trained("distilled", lambda: deepcopy(first.fn).requires_grad_(), make_loss, 4000, 2e-3)
    return ds.wrap(network, first.schedule, "flow", shape=first.shape)


@torch.no_grad()
def row(name: str, model: Network, scheduler: Any, steps: int, rounds: int) -> list[object]:
    plan = ds.calibrate(
        model.for_rows(torch.arange(COUNT // 2)), rounds, match=scheduler, match_steps=steps, progress=False
    )
    model = model.for_rows(COUNT // 2 + torch.arange(COUNT) % (COUNT // 2))  # conditioning that no fit saw
    noise, match = ds.randn((COUNT, *(model.shape or ())), SEED), SchedulerMatch(model, scheduler, steps)
    wanted, *short = (match.run(model, noise, n, COUNT, HOST).samples for n in (steps, rounds, 10))
    found = [ds.sample(model, noise=noise, plan=plan).samples, *short[: 1 + (steps > 10)]]
    cells = [with_interval(mean_interval(errors(samples, wanted)), 2) for samples in found]
    return [name, steps, rounds, *cells, "–"][:6]


def main() -> None:
    ddim, euler = DDIMScheduler(**policy.CONFIG), FlowMatchEulerDiscreteScheduler()
    rows = [row("Policy, clipped DDIM", policy.policy(), ddim, 100, rounds) for rounds in (3, 5)]
    rows.append(row("Distilled flow, Euler", distilled(euler), euler, DISTILLED_STEPS, 5))
    header = ["Run", "Its steps", "Calls", "Plan", "The scheduler", "The scheduler at 10 steps"]
    print(markdown_table(header, rows))


if __name__ == "__main__":
    main()
