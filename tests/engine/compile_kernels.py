"""Compile every Triton kernel, and print the resources of each as JSON.

The arguments are a compute capability and its shared memory per block in bytes. This is a script because one process
cannot both interpret and compile Triton kernels.
"""

import json
import sys
import warnings

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from lmextract.engine.kernels import validation
from lmextract.engine.kernels.cuda import COMPILER_OPTIONS, TritonKernels

POINTER_TYPES = {
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int32: "*i32",
    torch.int64: "*i64",
}
SCALAR_TYPES = {int: "i32", float: "fp32"}
# The head count, the KV head count and the head size. The last are those of Gemma 3 1B.
ATTENTION_SHAPES = [(16, 16, 64), (16, 16, 80), (16, 16, 128), (16, 2, 128), (4, 1, 256)]


class CompileOnlyKernels(TritonKernels):
    """Compiles each kernel for `capability` instead of launching it, and records its resources in `reports`."""

    def __init__(self, dtype, capability, shared_memory_bytes):
        super().__init__(torch.device("cpu"), dtype)
        self.target = GPUTarget("cuda", capability, 32)
        self.shared_memory_bytes = shared_memory_bytes
        self.reports = []

    def launch_kernel(self, kernel, grid, *args, **constants):
        options = {name: constants.pop(name) for name in ("num_warps", "num_stages") if name in constants}
        signature = dict.fromkeys(kernel.arg_names, "constexpr")
        attributes = {}
        for index, (parameter, arg) in enumerate(zip(kernel.params, args, strict=False)):
            is_tensor = isinstance(arg, torch.Tensor)
            signature[parameter.name] = POINTER_TYPES[arg.dtype] if is_tensor else SCALAR_TYPES[type(arg)]
            if is_tensor or (arg % 16 == 0 and not parameter.do_not_specialize):  # A real launch specializes these.
                attributes[index,] = [["tt.divisibility", 16]]
        source = ASTSource(kernel, signature, constants, attributes)
        compiled = triton.compile(source, self.target, COMPILER_OPTIONS | options)
        assert compiled.asm["cubin"]
        self.reports.append(
            {
                "name": kernel.__name__,
                "shared_memory_bytes": compiled.metadata.shared,
                "is_half_precision": self.dtype != torch.float32,
                "uses_tensor_cores": "mma" in compiled.asm["ptx"],
            }
        )


def launch_all_kernels(kernels):
    """Call each operation of `kernels` with the sizes of real models."""
    batch = next(validation.generate_random_batches())
    row_count = len(batch)
    metadata = validation.build_metadata(kernels, batch)
    for num_heads, num_kv_heads, head_size in ATTENTION_SHAPES:
        q = torch.zeros(row_count, num_heads, head_size, dtype=kernels.dtype)
        kv_cache = torch.zeros(2, validation.SLOT_COUNT, num_kv_heads, head_size, dtype=kernels.dtype)
        kernels.compute_attention(q, *kv_cache[:, :row_count], kv_cache, metadata, 1.0, 256)
    angles = torch.zeros(row_count, 32)
    kernels.apply_rotary_embedding(torch.zeros(row_count, 16, 128, dtype=kernels.dtype), angles, angles)
    kernels.silu_and_mul(torch.zeros(1, 2 * 8192, dtype=kernels.dtype))
    kernels.apply_norm(torch.zeros(1, 4096), torch.zeros(4096), None, 1e-5)
    kernels.apply_norm(torch.zeros(1, 2048), torch.zeros(2048), torch.zeros(2048), 1e-5)
    for k in (2, 10, 64):
        kernels.summarize_logits(torch.zeros(1, 50304, dtype=kernels.dtype), k)
    kernels.compute_similarity(torch.zeros(validation.SLOT_COUNT, 2048), metadata)
    kernels.compute_token_logits(
        torch.zeros(1, 2048), torch.zeros(1, 7, dtype=torch.int64), torch.zeros(9, 2048), torch.zeros(2048)
    )


def main():
    capability, shared_memory_bytes = map(int, sys.argv[1:])
    warnings.simplefilter("error")
    reports = []
    for dtype in validation.TOLERANCES:
        kernels = CompileOnlyKernels(dtype, capability, shared_memory_bytes)
        launch_all_kernels(kernels)
        reports += kernels.reports
    print(json.dumps(reports))


if __name__ == "__main__":
    main()
