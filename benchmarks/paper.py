"""The verbatim sampler on the paper's Gaussians: exact KL against T, and rounds in parallel."""

import numpy as np

import diffsamp as ds
from diffsamp.bench.tables import markdown_table
from diffsamp.exact import exact_kl, exact_variances, gaussian_kl
from diffsamp.models.targets import paper_gaussian

HALF_STEPS = [50, 100, 200, 400, 800, 1600]

rows = []
for size in [(10, 10), (100, 10), (500, 100)]:
    target = paper_gaussian(*size)
    kl = np.array(
        [exact_kl(ds.make_plan(target.schedule, "paper", 2 * T), target).mean() for T in HALF_STEPS]
    )
    slope = np.polyfit(np.log(HALF_STEPS), np.log(kl / np.log(HALF_STEPS) ** 4), 1)[0]
    rows.append([size, *(f"{value:.1e}" for value in kl), f"{slope:.2f}"])
print(markdown_table(["(d, k)", *(f"T = {T}" for T in HALF_STEPS), "Slope"], rows))

for seed in range(5):
    plan = ds.make_plan(target.schedule, "paper", 800, schedule_seed=seed)
    exact, wanted = exact_variances(plan, target)
    sequential, parallel = (ds.sample(target, count=64, seed=1, plan=plan, processors=n) for n in (1, 80))
    ratio = (parallel.samples.double().square().sum(0) / sequential.samples.double().square().sum(0)).cpu()
    change = float(gaussian_kl(wanted, exact * ratio) / gaussian_kl(wanted, exact)) - 1
    print(f"schedule {seed}: {parallel.rounds} rounds on 80 processors; KL changes by {change:+.2%}")
