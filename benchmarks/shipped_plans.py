"""Remakes shipped plans, from one teacher: python benchmarks/shipped_plans.py 5x1 7x8 …"""

import typer

import diffsamp as ds
from diffsamp.calibration import Teacher
from diffsamp.shipped import FOLDERS, config_path
from diffsamp.support.files import cache_folder

MODEL, TRAJECTORIES = "google/ddpm-cifar10-32", 256
# Evaluations beyond the teacher's, and trials. A CPU is the limit; more of both would help.
# 20x1 and 10x8 are left as they are: at this effort, their remakes had a fifth more error.
EFFORT = {
    "5x1": (18_000, 40),
    "7x1": (22_000, 40),
    "10x1": (44_000, 40),
    "5x8": (24_000, 1),
    "7x8": (22_100, 1),
}
PICTURES = {"5x1": "docs/images/report.png"}


def main(names: list[str]) -> None:
    model = ds.load(MODEL)
    teacher = Teacher(model, TRAJECTORIES, seed=1, max_rows=32, folder=cache_folder() / "shipped")
    for name in names:
        (rounds, processors), (evaluations, trials) = map(int, name.split("x")), EFFORT[name]
        budget = teacher.evaluations + evaluations
        plan = ds.calibrate(
            model,
            rounds,
            processors,
            teacher=teacher,
            budget=budget,
            trials=trials,
            picture=PICTURES.get(name),
        )
        plan.save(config_path("plans", FOLDERS[MODEL], f"{name}.json"))


if __name__ == "__main__":
    typer.run(main)
