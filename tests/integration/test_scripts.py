"""The README's code, the examples and the benchmarks all run."""

import re

import pytest
from support import ROOT, python

import symstep
from benchmarks.workloads import WORKLOADS

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_and_the_links_of_a_page_work(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, scope = page.read_text(), {"__name__": "page"}
    for block in re.findall(r"```python\n(.*?)```", text, re.S):
        exec(block, scope)
    for excerpt in re.findall(r"```py\n(.*?)```", text, re.S):
        kernel = [line.strip() for line in symstep.generate(scope["careful"]).splitlines()]
        assert all(line in kernel for line in excerpt.splitlines())
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists()


def test_the_transformer_learns_and_matches_plain_torch(tmp_path):
    text = python(ROOT / "examples/train_transformer.py", "--steps", 20, cwd=tmp_path).stdout
    assert "@triton.jit" in text
    first, last = map(float, re.search(r"Loss: (\S+) -> (\S+)", text).groups())
    assert last < 0.7 * first
    assert float(re.search(r"weights: (\S+)", text)[1]) < 1e-5


def test_workloads_have_the_sizes_of_the_real_models():
    sizes = {name: (len(WORKLOADS[name].shapes), WORKLOADS[name].numel) for name in WORKLOADS}
    assert sizes["gpt2"] == (148, 124_439_808)
    assert sizes["resnet50"] == (161, 25_557_032)


def test_a_classifier_trains_from_a_solver_file(tmp_path):
    text = python(ROOT / "examples/caffe_digits.py", cwd=tmp_path).stdout
    assert float(re.findall(r"accuracy (\S+)", text)[-1]) > 0.9


def test_ftrl_learns_and_ends_with_exact_zeros(tmp_path):
    text = python(ROOT / "examples/sparse_ftrl.py", cwd=tmp_path).stdout
    zeros, seen = map(int, re.search(r"zeros: (\d+) of the (\d+)", text).groups())
    assert float(re.search(r"accuracy: (\S+)", text)[1]) > 0.8
    assert seen / 3 < zeros < seen
