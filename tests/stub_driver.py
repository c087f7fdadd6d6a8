"""Sample with Triton's real launcher and compiler, for an H100, against a driver that runs nothing.

It is a script, since Triton's interpreter cannot be switched off. It prints a line for each compilation.
"""

import json

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import diffsamp as ds
import diffsamp_kernels
from devices.subjects import PLANS, Small, small_model
from diffsamp.bench.speed_workloads import free, mixture
from diffsamp.engine import Run, bind, start_run
from diffsamp.models.targets import ring


class Driver:
    get_current_device = staticmethod(lambda: 0)
    get_current_stream = staticmethod(lambda device: 0)
    get_current_target = staticmethod(lambda: GPUTarget("cuda", 90, 32))


launch, seen, case = JITFunction.run, {}, ""


def compile_only(kernel, *arguments, warmup, **options):
    compiled = launch(kernel, *arguments, warmup=True, **options)
    if id(compiled) not in seen:
        seen[id(compiled)] = compiled
        code = {stage: compiled.asm[stage] for stage in ("ttir", "ptx")}
        print(
            json.dumps({"case": case, "kernel": kernel.__name__, "cubin": len(compiled.asm["cubin"]), **code})
        )


triton.runtime.driver.set_active(Driver())
JITFunction.run, diffsamp_kernels.DEVICE_TYPE = compile_only, "cpu"


def two_rounds(model, plan, count, seed=0, **options):
    """Nothing runs, so no result is read."""
    noise = ds.randn((count, *model.shape), seed)
    run = start_run(
        bind(plan, model.schedule, model.prediction), noise, input_dtype=model.input_dtype, **options
    )
    for _ in range(2):
        run.launch(run.x)
        Run.count_round(run)


large, points = free(), ring()
noisy = ds.make_plan(points.schedule, "midpoint", 40, segments=2)
CASES = {
    "large": lambda: two_rounds(large, ds.make_plan(large.schedule), 2),
    "again": lambda: two_rounds(large, ds.make_plan(large.schedule, steps=33), 2, seed=1),
    "one number": lambda: two_rounds(free((1,)), ds.make_plan(large.schedule, "ddim"), 1),
    "noisy": lambda: two_rounds(points, noisy, 700),
    "bands": lambda: two_rounds(small_model(Small().to(torch.bfloat16)), PLANS["parallel and banded"], 1),
    "sweeps": lambda: two_rounds(points, noisy, 700, processors=8),
    "one sweep": lambda: two_rounds(free((1,)), ds.make_plan(large.schedule, "ddim"), 1, processors=2),
    "banded sweeps": lambda: two_rounds(
        small_model(Small().half()), PLANS["banded"], 1, processors=2, sweeps=9
    ),
    "one component": lambda: mixture(1, 1).score(torch.ones(1, 1), 1.0),
    "few components": lambda: points.denoise(torch.ones(9, 2), 1.0),
    "many components": lambda: mixture(20_000, 128).score(torch.ones(4, 128), 1.0),
}
for case in CASES:
    CASES[case]()
