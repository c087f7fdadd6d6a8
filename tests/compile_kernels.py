"""Compile each kernel for an H100. It runs as a script, since Triton's interpreter cannot be switched off."""

import re

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from diffsamp_kernels.advance_triton import advance_kernel
from diffsamp_kernels.mixture_triton import mixture_kernel, tile_shape


def compile_for_h100(kernel, types, constants, aligned=()):
    """A launch turns an argument of 1 into a constant, and notes those that are multiples of 16."""
    types = dict.fromkeys(["count", "size", "node_stride"], "i32") | types
    signature = {
        name: "constexpr" if name in constants else types.get(name, "*fp32") for name in kernel.arg_names
    }
    hints = {(kernel.arg_names.index(name),): [["tt.divisibility", 16]] for name in aligned}
    compiled = triton.compile(ASTSource(kernel, signature, constants, hints), GPUTarget("cuda", 90, 32))
    assert compiled.asm["cubin"]
    assert "f64" not in compiled.asm["ttir"]  # a stray Python float would widen the arithmetic
    assert "tt.dot" not in compiled.asm["ttir"]  # Triton can turn a sum of products into one, in TF32
    print(kernel.__name__, re.search(r"\.target \w+", compiled.asm["ptx"])[0])
    return compiled.asm["ptx"]


def compile_advance(half, nodes, depth, samples, extras, ones=(), aligned=()):
    types = {"output": f"*{half}", "cast": f"*{half}", "keys": "*i64", "band": "*i32"}
    constants = {"NODES": nodes, "DEPTH": depth, "SAMPLES": samples, "ELEMENTS": 1024 // samples}
    constants |= dict.fromkeys(["PER_SAMPLE", "NOISY", "CAST"], extras) | dict.fromkeys(ones, 1)
    return compile_for_h100(advance_kernel, types, constants | {"PER_BAND": nodes > 1}, aligned)


large = compile_advance("fp32", 1, 8, 1, False, aligned=["x", "output", "history", "result", "size"])
assert large.count("ld.global.v4") >= 2 * (2 + 4)  # 16-byte loads: the input, the output and four terms
compile_advance("fp32", 1, 1, 1024, False, ones=["count", "size"])
compile_advance("fp16", 1, 4, 512, True)
compile_advance("bf16", 8, 3, 1, True, ones=["count"])

for total, size, flag in [(1, 1, True), (8, 2, False), (100_000, 128, True)]:
    constants = tile_shape(total, size) | {"TOTAL": total, "SHARED": flag and size > 1, "SCORE": flag}
    compile_for_h100(mixture_kernel, {}, constants | ({"count": 1, "size": 1} if size == 1 else {}))
