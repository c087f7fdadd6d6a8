"""Compile each kernel for an H100. It runs as a script, since Triton's interpreter cannot be switched off."""

import re

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from diffsamp_kernels.advance_triton import advance_kernel


def compile_for_h100(kernel, types, constants):
    signature = {
        name: "constexpr" if name in constants else types.get(name, "*fp32") for name in kernel.arg_names
    }
    compiled = triton.compile(ASTSource(kernel, signature, constants), target=GPUTarget("cuda", 90, 32))
    assert compiled.asm["cubin"]
    assert "f64" not in compiled.asm["ttir"]  # a stray Python float would widen the arithmetic
    print(kernel.__name__, re.search(r"\.target \w+", compiled.asm["ptx"])[0])


for half, nodes, depth, samples, extras in [
    ("fp32", 1, 1, 1, False),
    ("fp16", 1, 4, 512, True),
    ("bf16", 8, 3, 1, True),
]:
    types = {"output": f"*{half}", "cast": f"*{half}", "keys": "*i64", "count": "i32", "size": "i32"}
    types |= {"band": "*i32", "node_stride": "i32"}
    constants = {"NODES": nodes, "DEPTH": depth, "SAMPLES": samples, "ELEMENTS": 1024 // samples}
    constants |= dict.fromkeys(["PER_SAMPLE", "NOISY", "CAST"], extras)
    constants["PER_BAND"] = nodes > 1
    if nodes > 1:
        constants["count"] = 1  # Triton turns an argument of 1 into a constant
    compile_for_h100(advance_kernel, types, constants)
