"""The tables have one description, which everything that fills or reads them follows."""

import pytest
from support import assert_close, give_gradients, parameters

import symstep
from symstep import rules
from symstep.codegen import program
from symstep.codegen.compiler import program_of
from symstep.codegen.ir import Space
from symstep.codegen.tables import TABLES, Columns, TilingColumns, table_of


@pytest.mark.parametrize("rule", [rules.adafactor, rules.clipped(rules.lamb)], ids=lambda r: r.name)
def test_no_two_things_share_a_column(rule):
    compiled = program_of(rule, state_format="int8")
    columns = compiled.columns
    cells = [(table_of(ref), columns.of(ref)) for ref in compiled.refs(*Space)]
    cells += [("tensors", column) for column in columns.parts.values()]
    for sizes, first, end in columns.tilings.values():
        cells += [("tensors", column) for column in (*sizes, first, end)]
    assert len(set(cells)) == len(cells)
    assert all(0 <= column < columns.widths[table] for table, column in cells)
    assert list(columns.widths) == list(TABLES)


class Mirrored(Columns):
    """The table of tensors from right to left, and one column wider."""

    def __init__(self, *args):
        super().__init__(*args)
        last = self.widths["tensors"]
        self.widths["tensors"] += 1
        self.addresses = {ref: last - n for ref, n in self.addresses.items()}
        self.parts = {ref: last - n for ref, n in self.parts.items()}
        self.tilings = {
            tiling: TilingColumns([last - n for n in sizes], last - first, last - end)
            for tiling, (sizes, first, end) in self.tilings.items()
        }
        self._all |= self.addresses


@pytest.fixture
def mirrored_rule(monkeypatch):
    """A new rule, so that no program of it has the usual columns."""
    monkeypatch.setattr(program, "Columns", Mirrored)

    def mirrored(w, g, s, *, lr=0.5):
        s.total = s.total + g
        return w - lr * s.total * symstep.mean(g, -1) / symstep.norm(g)

    return symstep.rule(mirrored)


def test_batches_and_kernels_follow_another_layout(mirrored_rule, backend):
    give_gradients(params := parameters([(70, 67), (65, 130)]))
    expected = [p - p.grad * p.grad.mean(1, keepdim=True) / p.grad.norm() / 2 for p in params]
    symstep.Optimizer(params, mirrored_rule, backend=backend).step()
    assert_close(params, expected)


def test_an_exported_launcher_follows_another_layout(mirrored_rule):
    pytest.importorskip("triton")
    text = symstep.export(mirrored_rule, backend="triton", shapes=[(5, 7)])  # It runs the file.
    assert "weight=0," not in text
    assert "weight=" in text
