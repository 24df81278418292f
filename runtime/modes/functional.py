"""A rule as a pure function, for autograd and `torch.func`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from symstep.codegen.tasks import View
from symstep.rules.language import Rule
from symstep.rules.language.keywords import refuse_unknown
from symstep.rules.language.rule import require_rule
from symstep.runtime.backends.torch import pure
from symstep.runtime.backends.torch.library import seed_of
from symstep.runtime.internals import pytree

Tree = Any
"""A tensor, or lists, tuples and dicts of them."""

_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


class Functional:
    """`weights, state = step(weights, gradients, state, **hyperparameters)`.

    Gradients and state are arranged as the weights are. A weight's state is a dict with the keys of
    `optimizer.state[p]`, and its gradient may be None.
    """

    def __init__(self, rule: Rule, seed: int, defaults: Mapping[str, Any]) -> None:
        require_rule(rule)
        if type(seed) is not int:
            raise ValueError(f"`seed` must be an integer, got {seed!r}")
        self.rule, self._seed, self._defaults = rule, seed, rule.defaults
        self._defaults = self._values(defaults)

    def init(self, weights: Tree, /, **hyperparameters: Any) -> Tree:
        """The state before the first step."""
        jobs, tree = self._jobs(weights, None, None, hyperparameters)
        return tree.unflatten([job.full_state() for job in jobs])

    def __call__(
        self, weights: Tree, gradients: Tree, state: Tree, /, **hyperparameters: Any
    ) -> tuple[Tree, Tree]:
        """The new weights and the new state. Nothing that is passed in is changed."""
        if missing := set(self.rule.inputs) - hyperparameters.keys() - self._defaults.keys():
            raise TypeError(
                f"A step of rule {self.rule.name!r} needs the inputs {sorted(missing)}."
            )
        jobs, tree = self._jobs(weights, gradients, state, hyperparameters)
        results = pure.run(jobs, is_differentiated=True)
        new = map(_like, (r.weight for r in results), pytree().tree_leaves(weights))
        return tree.unflatten(new), tree.unflatten([r.state for r in results])

    def view(self, name: str, weights: Tree, state: Tree, /, **hyperparameters: Any) -> Tree:
        """One of the rule's views of the weights, such as "ema" or "eval"."""
        jobs, tree = self._jobs(weights, weights, state, hyperparameters)
        having = [n for n, job in enumerate(jobs) if name in job.trace.views]
        if not having:
            known = sorted({view for job in jobs for view in job.trace.views})
            raise ValueError(f"There is no view {name!r}. Rule {self.rule.name!r} has {known}.")
        results = pure.run([jobs[n] for n in having], View(name), is_differentiated=True)
        viewed = {n: result.weight for n, result in zip(having, results, strict=True)}
        pairs = enumerate(pytree().tree_leaves(weights))
        return tree.unflatten([_like(viewed[n], w) if n in viewed else w for n, w in pairs])

    def __repr__(self) -> str:
        return f"functional({self.rule!r})"

    def _values(self, given: Mapping[str, Any]) -> dict[str, Any]:
        refuse_unknown(given, self.rule.keywords, self.rule.name)
        for name, value in given.items():
            # A tensor's value may be out of reach under a transform.
            if not any(isinstance(x, Tensor) for x in pytree().tree_leaves(value)):
                self.rule.keywords[name].check_range(value)
        return self._defaults | dict(given)

    def _jobs(
        self, weights: Tree, gradients: Tree, state: Tree, given: Mapping[str, Any]
    ) -> tuple[list[pure.Job], Any]:
        values = self._values(given)
        binding = self.rule.bind(values)
        numbers = pure.with_inputs(binding.numbers, values)
        leaves, tree = pytree().tree_flatten(weights)
        columns = leaves, _arranged(gradients, tree, "gradients"), _arranged(state, tree, "state")
        jobs = []
        for position, (w, g, entry) in enumerate(zip(*columns, strict=True)):
            w, g = _plain(w), _plain(g)
            _check(position, w, g, entry)
            entry = {key: _plain(value) for key, value in (entry or {}).items()}
            trace = self.rule.variant(binding, tuple(w.shape))
            jobs.append(pure.Job(trace, w, g, entry, numbers, seed_of(self._seed, position)))
        return jobs, tree


def functional(rule: Rule, /, *, seed: int = 0, **hyperparameters: Any) -> Functional:
    """A pure function that takes one step by the rule, in plain torch.

    The keywords given here are defaults for each call. Any number may be a tensor, and be
    differentiated for. Where a derivative would be infinite, as a root's is at 0, it is 0.
    """
    return Functional(rule, seed, hyperparameters)


def _arranged(values: Tree, tree: Any, what: str) -> list[Any]:
    if values is None:
        return [None] * tree.num_leaves
    if tree.type in (list, tuple) and isinstance(values, list | tuple):
        values = tree.type(values)  # `torch.autograd.grad` returns a tuple for a list.
    try:
        return tree.flatten_up_to(values)
    except ValueError as error:
        raise ValueError(f"The {what} must be arranged as the weights are. {error}") from None


def _plain(x: Any) -> Any:
    """Dense, and with a complex number as two reals along a last axis, as a step sees it."""
    x = x.to_dense() if isinstance(x, Tensor) and x.is_sparse else x
    return torch.view_as_real(x.resolve_conj()) if isinstance(x, Tensor) and x.is_complex() else x


def _like(new: Tensor, old: Tensor) -> Tensor:
    return torch.view_as_complex(new.contiguous()) if old.is_complex() else new


def _check(position: int, w: Any, g: Any, entry: Any) -> None:
    if not isinstance(w, Tensor) or w.dtype not in _DTYPES:
        found = w.dtype if isinstance(w, Tensor) else type(w).__name__
        raise TypeError(f"Weight {position} must be a tensor of floats, got {found}.")
    if g is not None and not (isinstance(g, Tensor) and g.shape == w.shape and g.dtype in _DTYPES):
        raise ValueError(
            f"Gradient {position} must be a tensor of floats, of shape {list(w.shape)}."
        )
    if entry is not None and not isinstance(entry, Mapping):
        raise TypeError(f"The state of weight {position} must be a dict, as `init` makes.")
