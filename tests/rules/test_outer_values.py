"""A rule keeps the outer values that it had when it was defined."""

import argparse
import dataclasses
import functools
import pickle
import sys
import types

import numpy as np
import pytest
import torch

import symstep
from symstep import RuleError, call, rule
from symstep.rules import ema, sgd, wrapper

SCALE = 2


def scale():
    return SCALE


@dataclasses.dataclass
class Config:
    value: int = 2

    @property
    def same(self):
        return self.value

    def get(self):
        return self.value

    def __call__(self):
        return self.value


def reading(read):
    """Only the variant that is traced later reads the value."""
    return rule(lambda w, g, s, *, late=False: w - (read() if late else 1) * g)


def variable():
    value = 2

    def change():
        nonlocal value
        value = 3

    return lambda: value, change


def module_global():
    return scale, lambda: globals().update(SCALE=3)


def item():
    table = {"a": [2]}
    return lambda: table["a"][0], lambda: table["a"].insert(0, 3)


def new_key():
    table = {}
    return lambda: table.get("a", 2), lambda: table.update(a=3)


def attribute():
    args = argparse.Namespace(inner=Config())
    return lambda: args.inner.same, lambda: setattr(args.inner, "value", 3)


def method():
    config = Config()
    return config.get, lambda: setattr(config, "value", 3)


def callable_object():
    config = Config()
    return config, lambda: setattr(config, "value", 3)


def bound_argument():
    config = Config()
    return functools.partial(Config.get, config), lambda: setattr(config, "value", 3)


def users_module():
    settings = types.ModuleType("settings")
    settings.value = 2
    return lambda: settings.value, lambda: setattr(settings, "value", 3)


@pytest.fixture(autouse=True)
def global_is_put_back(monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "SCALE", 2)


CASES = [variable, module_global, item, new_key, attribute, method, callable_object]


@pytest.mark.parametrize("case", [*CASES, bound_argument, users_module])
def test_later_variants_wrappers_derived_rules_and_pickles_see_the_first_value(case):
    read, change = case()
    made = reading(read)
    before = pickle.dumps(made)
    change()
    assert read() == 3
    copies = [pickle.loads(before), pickle.loads(pickle.dumps(made))]
    for later in (made, ema(made), made.subs(late=True), *copies):
        assert "w_next = -2*g + w" in lines(later)
    assert read() == 3


def lines(made):
    return made.trace(late=True).describe()


def test_wrappers_and_replacements_keep_theirs():
    factor = 2
    doubling = wrapper(lambda w, g, s, inner: inner(w, factor * g))
    replaced = sgd.replace(update=lambda update: factor * update)
    substituted = sgd.subs(g=lambda g: factor * g)
    factor = 3
    for made in (doubling(sgd), replaced, substituted):
        assert made.trace().describe()[0] == "update = 2*g*lr"


def test_a_called_function_keeps_them_too():
    def scaled(x):
        return SCALE * x

    made = rule(
        lambda w, g, s: call(scaled, g, shape=w.shape) + call(lambda x: SCALE * x, g, shape=w.shape)
    )
    made.trace((2,))
    globals().update(SCALE=3)
    params = [torch.zeros(2), torch.zeros(3)]
    for p in params:
        p.grad = torch.ones_like(p)
    symstep.Optimizer(params, made, backend="torch").step()
    assert torch.cat(params).tolist() == [4] * 5


def test_what_cannot_be_copied_is_refused_once_it_has_changed():
    class Settings:
        value = 2

    table = np.array([2.0])
    by_class, by_array = reading(lambda: Settings.value), reading(lambda: table[0])
    Settings.value = table[0] = 3
    for made, name in ((by_class, "Settings"), (by_array, "table")):
        with pytest.raises(RuleError, match=f"`{name}`.* has changed.*make the value a keyword"):
            lines(made)


def test_a_helper_may_be_defined_below_the_rule_and_call_itself():
    made = rule(lambda w, g, s, *, late=False: halved(g, 2) if late else w)

    def halved(x, times):
        return halved(x / 2, times - 1) if times else x

    assert lines(made) == ["w_next = g/4"]


def test_a_rule_may_close_over_a_model_that_trains_and_over_libraries():
    model = torch.nn.Linear(2, 2)
    model.value, model.data, model.library = 2, list(range(10**5)), pytest
    made = reading(lambda: model.library.approx(model.value).expected + model.data[0])
    model.value = 3
    torch.nn.init.zeros_(model.weight)
    assert lines(made) == ["w_next = -2*g + w"]
    assert model.value == 3
