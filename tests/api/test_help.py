"""What `help`, `dir` and `--version` tell a user."""

import inspect
import pydoc
import re
import typing

import pytest
from support import ROOT

import symstep
from symstep import caffe, optim, paddle, rules
from symstep.cli import main

MODULES = symstep, rules, optim, paddle, caffe


def shown(thing):
    return pydoc.render_doc(thing, renderer=pydoc.plaintext)


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_each_public_name_has_a_text_of_its_own(module):
    for name in set(module.__all__) - {"CATALOGUE"}:
        thing = getattr(module, name)
        doc = vars(thing).get("__doc__") or thing.__doc__
        assert doc not in (None, "", type(thing).__doc__, typing.Any.__doc__), name
        assert not doc.startswith(f"{name}("), f"{name} has only the text that Python makes"
        assert doc.splitlines()[0] in shown(thing), name


@pytest.mark.parametrize("module", [optim, paddle], ids=["optim", "paddle"])
def test_no_two_classes_open_with_the_same_line(module):
    classes = {getattr(module, name) for name in module.__all__}
    assert len({each.__doc__.splitlines()[0] for each in classes}) == len(classes)


def test_help_shows_a_rules_text_and_all_its_keywords():
    text = shown(rules.adamw)
    assert "Adam with decoupled decay" in text
    assert (
        "adamw(w, g, s, /, *, lr=0.001, betas=(0.9, 0.999), eps=1e-08, weight_decay=0.01, "
        "amsgrad=False, maximize=False)"
    ) in re.sub(r"\s+", " ", text).replace("( ", "(").replace(" )", ")")
    assert "Keywords added: max_norm=1.0." in shown(rules.clipped)
    wrapped = rules.clipped(rules.muon)
    assert list(inspect.signature(wrapped).parameters)[3:] == list(wrapped.keywords)
    assert "ns_steps=5" in shown(wrapped)


def test_names_that_are_imported_on_demand_are_listed(monkeypatch):
    for name in ("optim", "paddle", "caffe"):  # As before they are first used.
        monkeypatch.delattr(symstep, name)
    assert {"Optimizer", "export", "optim", "paddle", "caffe", "where"} <= set(dir(symstep))
    text = shown(symstep)
    assert "class Optimizer(" in text
    for name in symstep.__all__:
        if inspect.isfunction(getattr(symstep, name)):
            assert f"\n    {name}(" in text


def test_the_version_is_written_once(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"symstep {symstep.__version__}\n"
    assert 'version = { attr = "symstep.__version__" }' in (ROOT / "pyproject.toml").read_text()
