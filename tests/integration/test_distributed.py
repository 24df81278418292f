"""Real processes over loopback gloo. The cases are in programs/on_ranks.py."""

import importlib.util
import re

import pytest
from support import ROOT, python


def on_ranks(ranks, folder, *cases):
    program = ROOT / "tests/programs/on_ranks.py"
    python(program, ranks, folder, *cases, TRITON_INTERPRET="1", GLOO_SOCKET_IFNAME="lo")


def test_replicas_and_partitions(tmp_path):
    on_ranks(2, tmp_path, "ddp", "seeds", "zero", "fsdp1")


def test_views_and_other_forms_of_checkpoint_under_fsdp2(tmp_path):
    on_ranks(
        2, tmp_path, "views_under_fsdp2", "whole_and_flattened_state_dicts", "torchs_checkpoint"
    )


def test_shards_give_the_result_of_one_process(tmp_path):
    pytest.importorskip("triton")
    cases = "collectives_are_batched", "one_ranks_nan_stops_all_and_partial_gradients_are_summed"
    on_ranks(3, tmp_path, "fsdp2", "fused_back_ends", *cases)


def test_any_placement_on_meshes_of_one_and_two_dimensions(tmp_path):
    on_ranks(4, tmp_path, "meshes", "fsdp2_over_tensor_parallel")


def test_a_checkpoint_of_two_ranks_resumes_exactly_on_three_and_on_one(tmp_path):
    for ranks, case in ((2, "save"), (3, "resume"), (1, "resume")):
        on_ranks(ranks, tmp_path, case)


def test_the_torchrun_example_learns():
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    text = python(
        *launcher, "--nproc-per-node", 2, ROOT / "examples/fsdp2.py", GLOO_SOCKET_IFNAME="lo"
    ).stdout
    first, *_, last = map(float, re.findall(r"loss (\S+)", text))
    assert last < first / 5


def test_deepspeed_trains_saves_and_resumes_as_with_torch(tmp_path):
    if not importlib.util.find_spec("deepspeed"):
        pytest.skip("needs deepspeed")
    python(ROOT / "tests/programs/under_deepspeed.py", tmp_path, GLOO_SOCKET_IFNAME="lo")
