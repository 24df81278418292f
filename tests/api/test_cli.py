import ast

import pytest
from support import python

from symstep.cli import main
from symstep.rules import CATALOGUE

FILE = """\
from symstep import rule
@rule
def mine(w, g, s, *, lr=0.1):  # é
    s.velocity = s.velocity + g
    return w - lr * s.velocity
"""


def test_list_names_every_rule(capsys):
    assert main(["list"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == list(CATALOGUE)


@pytest.mark.parametrize("form", ["equations", "ir", "triton", "numba", "torch"])
@pytest.mark.parametrize("saved", [FILE.encode(), FILE.replace("\n", "\r\n").encode("utf-8-sig")])
def test_show_prints_a_rule_from_a_file(form, saved, tmp_path, capsys):
    (tmp_path / "my rules.py").write_bytes(saved)
    assert main(["show", f"{tmp_path}/my rules.py:mine", "--as", form]) == 0
    text = capsys.readouterr().out
    assert "velocity = g + velocity_prev" in text
    if form in ("triton", "numba", "torch"):
        assert any(isinstance(node, ast.FunctionDef) for node in ast.parse(text).body)


def test_settings_choose_the_variant(capsys):
    main(["show", "SGD", "--set", "momentum=0.9", "--set", "nesterov=true"])
    assert "update = lr*(g + momentum*momentum_buffer)" in capsys.readouterr().out


def test_ptx_needs_no_gpu():
    pytest.importorskip("triton")
    text = python("-m", "symstep", "show", "adamw", "--as", "ptx", "--arch", "sm_90").stdout
    assert ".target sm_90" in text
    assert "ld.global.v4" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["adamv"], "Did you mean `adam"),
        (["absent.py:mine"], "no file absent.py"),
        (["good.py"], "good.py:my_rule"),
        (["good.py:yours"], "It has: mine"),
        (["broken.py:mine"], "broken.py:6 fails to import: ZeroDivisionError"),
        (["wrong.py:mine"], "wrong.py:4, rule 'mine'"),
        (["adam", "--set", "lrr=1"], "Did you mean `lr`"),
    ],
)
def test_mistakes_get_one_line_and_a_status(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "good.py").write_text(FILE)
    (tmp_path / "broken.py").write_text(FILE + "1 / 0\n")
    (tmp_path / "wrong.py").write_text(FILE.replace("= s.velocity", "= s.velocty"))
    assert main(["show", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
