"""Run the real Triton launcher against a driver that compiles for a GPU but launches nothing.

Prints, as JSON, what the compiled kernels look like. Usage: compile_for_gpus.py ARCH RULE...
"""

import json
import math
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import networkx
import torch
import triton

import symstep
from symstep.codegen.ir import ARRAYS, ELEMENT, Space
from symstep.codegen.launch_config import DEFAULT_CONFIGS
from symstep.codegen.tiling import FLAT
from symstep.runtime.backends import choice
from symstep.runtime.backends.triton.compiler import target_named

sys.path.insert(0, str(Path(__file__).parent.parent))
sys.path.insert(0, str(Path(__file__).parent.parent / "codegen"))
from test_functions import CASES
from test_reductions import statistics

ARCH, TRITON = sys.argv[1], DEFAULT_CONFIGS["triton"]
TYPE_NAMES = {torch.int64: "*i64", torch.float64: "*fp64"}
launches = []


def launcher_cls(source, metadata):
    def launch(x, y, z, stream, function, packed, details, enter, leave, *args):
        assert [TYPE_NAMES[arg.dtype] for arg in args] == list(source.signature.values())
        launches.append(x * y * z)
        args[2].fill_(1)  # The slots, from which matrix stages learn their branches.

    return launch


triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_target=lambda: target_named(ARCH),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        launcher_cls=launcher_cls,
        utils=SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 2**16},
            load_binary=lambda *args: (1, 1, 0, 0, 1024),
            unload_module=lambda module: None,
        ),
    )
)
choice.choose = lambda backend, device: TRITON


@symstep.rule
def every_function(w, g, s):
    return sum(case(w, g) + case(symstep.mean(w), s.t) for case in CASES.values())


def cuobjdump(kernel, *options):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, *options, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def is_whole(ref, node):
    """Whether an access moves a value for each element of the parameter."""
    domain = ref.domain if ref.space is Space.SCRATCH else node.domain
    return ref.space in ARRAYS and ref.space is not Space.SCALES and domain == ELEMENT


def describe(stage, kernel):
    reads = [x for x, ref in stage.reads.items() if is_whole(ref, x)]
    writes = [x for ref, x in stage.writes.items() if is_whole(ref, x)]
    found = {
        "bytes": [sum(x.dtype.size for x in side) for side in (reads, writes)],
        "elements": math.prod(TRITON.tile(stage.tiling)) if stage.tiling else 0,
        "is_flat": stage.tiling == FLAT,
        "has_branches": bool(stage.predicates),
    }
    if ARCH.startswith("gfx"):
        text = kernel.asm["amdgcn"]
        wide = [len(re.findall(rf"(?:global|buffer)_{a}_dwordx4", text)) for a in ("load", "store")]
        # The back end also merges the loads of a stage's scalars, which lie at no thread's offset.
        wide[0] = len(re.findall(r"global_load_dwordx4 \S+ v\[|buffer_load_dwordx4", text))
        spills = int(re.search(r"private_segment_fixed_size: *(\d+)", text)[1])
        return found | {"wide": wide, "local": spills, "threads": 64 * kernel.metadata.num_warps}
    text = kernel.asm["ptx"]
    wide = [len(re.findall(rf"{a}\.global\.(?:v4\.b32|v2\.b64)", text)) for a in ("ld", "st")]
    usage = dict(re.findall(r"(\w+):(\d+)", cuobjdump(kernel, "-res-usage")))
    if ARCH == "sm_90":
        found["instructions"] = fast_path_length(kernel)
    return found | {
        "wide": wide,
        "local": int(usage["STACK"]) + int(usage["LOCAL"]),
        "threads": 32 * kernel.metadata.num_warps,
        "registers": int(usage["REG"]),
        "approximate": re.findall(r"(?:div|sqrt)\.(?:approx|full|rn\.ftz)\S*|atom\.", text),
    }


def fast_path_length(kernel):
    """The instructions on the shortest way from the entry, through a 128-bit load, to an exit."""
    lines = re.findall(r"^\s+/\*([0-9a-f]+)\*/\s+(.*?) ?;", cuobjdump(kernel, "-sass"), re.M)
    code = {int(address, 16): text for address, text in lines}
    flow = networkx.DiGraph()
    for address, text in code.items():
        if "BRA" in text:
            flow.add_edge(address, int(text.split()[-1], 16))
        if "EXIT" in text:
            flow.add_edge(address, "exit")
        if not re.fullmatch(r"BRA 0x\w+|EXIT|RET.*", text):
            flow.add_edge(address, address + 16)
    wide = next((address for address, text in code.items() if "LDG.E.128" in text), None)
    legs = [(0, wide), (wide, "exit")] if wide else []
    return sum(networkx.shortest_path_length(flow, *leg) for leg in legs)


def compile_and_launch(rule, dtype=torch.float32, is_permuted=False, is_sparse=False, **settings):
    p = torch.zeros(256, 512, dtype=dtype)
    if is_permuted:
        p = p.view(256, 8, 8, 8).to(memory_format=torch.channels_last)
    p.grad = torch.ones_like(p).to_sparse(1) if is_sparse else torch.ones_like(p)
    optimizer = symstep.Optimizer([p], rule, **settings)
    launches.clear()
    optimizer.step()
    plan = optimizer.describe_step().plan
    pairs = zip(plan.batches[0].program.kernels, plan._launchers[0]._kernels, strict=True)
    fused = [(stage, kernel) for stage, kernel in pairs if kernel]
    for (stage, _), programs in zip(fused, launches, strict=True):
        assert (
            stage.domain != ELEMENT or programs * math.prod(TRITON.tile(stage.tiling)) == p.numel()
        )
    return (describe(stage, kernel) for stage, kernel in fused)


rules = symstep.rules
report = {name: compile_and_launch(rules.CATALOGUE[name]) for name in sys.argv[2:]}
for dtype in (torch.bfloat16, torch.float16, torch.float64):
    report[f"adamw {dtype}"] = compile_and_launch(rules.adamw, dtype)
report["lamb channels_last"] = compile_and_launch(rules.lamb, torch.bfloat16, is_permuted=True)
for dtype, state, weight in (
    ("float32", "int8", ""),
    ("bfloat16", "int8", "split8"),
    ("bfloat16", "bfloat16", "split16"),
):
    formats = {"state_format": state, "weight_format": weight or "nearest"}
    kernels = compile_and_launch(rules.adamw, getattr(torch, dtype), **formats)
    report[f"adamw, {state} state {weight}".strip()] = kernels
report["wrapped"] = compile_and_launch(rules.ema(rules.lookahead(rules.clipped(rules.adamw))))
for lazy in (False, True):
    report[f"sparse, {lazy=}"] = compile_and_launch(rules.adam, is_sparse=True, lazy=lazy)
# These need only compile: trigonometry takes a stack, and twelve reductions are no real rule.
compile_and_launch(statistics)
if ARCH in ("sm_90", "gfx942"):  # Each maker's library, for float32 elements and float64 scalars.
    compile_and_launch(every_function)
print(json.dumps({name: list(kernels) for name, kernels in report.items()}))
