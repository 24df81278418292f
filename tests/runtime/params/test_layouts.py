"""Tensors as they really lie in memory."""

import pytest
import torch
from support import LAYOUTS, SHAPE, assert_close, clones, give_gradients, parameters, run

import symstep

GRADIENTS = LAYOUTS | {
    "gaps": lambda x: torch.stack([x, x], -1)[..., 0],
    "expanded": lambda x: x[:1, :, :1].expand(x.shape),
    "negated": torch._neg_view,
    "symbolic_zero": lambda x: torch._efficientzerotensor(x.shape, device=x.device),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_gradients_are_paired_by_logical_index(layout, backend):
    p = LAYOUTS[layout](torch.randn(SHAPE)).requires_grad_()
    twin = p.detach().clone(memory_format=torch.contiguous_format)
    ours = symstep.optim.Adam([p], lr=0.1, backend=backend)
    theirs = torch.optim.Adam([twin], lr=0.1, foreach=False)
    for arrange in GRADIENTS.values():
        p.grad = arrange(torch.randn(SHAPE))
        twin.grad = torch.empty(SHAPE).copy_(p.grad)
        ours.step()
        theirs.step()
    assert_close([p, ours.state[p]["exp_avg"]], [twin, theirs.state[twin]["exp_avg"]])
    assert ours.state[p]["exp_avg"].stride() == p.stride()


@pytest.mark.parametrize(
    "move",
    [
        lambda x: x.clone(),
        lambda x: x.T,
        lambda x: x.T.contiguous().T,
        lambda x: x.double(),
    ],
)
def test_a_parameter_that_moves_is_followed_and_keeps_its_state(move, backend):
    params = parameters([(6, 6)])
    twins = clones(params)
    ours, theirs = symstep.optim.Adam(params, backend=backend), torch.optim.Adam(twins)
    run(ours, theirs)
    for p in (*params, *twins):
        p.grad, p.data = None, move(p.data)
    theirs.load_state_dict(theirs.state_dict())
    run(ours, theirs, steps=2)
    assert_close([params[0].float()], twins)


def test_nothing_beyond_a_tensor_is_written(backend):
    arena = torch.ones(3000)
    params = [arena[1:18], arena[32:1057], arena[1058:1059]]
    give_gradients(params)
    expected = arena.clone()
    for p in params:
        expected[p.storage_offset() :][: p.numel()] -= p.grad
    symstep.optim.SGD(params, lr=1, backend=backend).step()
    assert torch.equal(arena, expected)


def overlapping():
    arena = torch.zeros(10)
    return [arena[:6].requires_grad_(), arena[5:].requires_grad_()]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [torch.zeros(3, dtype=torch.float8_e5m2, requires_grad=True)], "float8"),
        (lambda: [torch.eye(3).to_sparse().requires_grad_()], "sparse"),
        (lambda: [torch.zeros(4, 4)[:, :2].requires_grad_()], "gaps"),
        (lambda: [torch.zeros(1).expand(3).requires_grad_()], "gaps or overlaps"),
        (overlapping, "share memory"),
        (lambda: parameters([(3,)]) * 2, "share memory"),
    ],
)
@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_unsupported_parameters_are_refused_by_name(make, message):
    with pytest.raises(ValueError, match=f"parameter 'p0'.*{message}"):
        symstep.optim.Adam([(f"p{n}", p) for n, p in enumerate(make())])


def test_a_tensor_subclass_that_hides_its_data_is_refused():
    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
            raise NotImplementedError

    p = torch.Tensor._make_wrapper_subclass(Wrapper, (3,), requires_grad=True)
    with pytest.raises(ValueError, match="is a Wrapper"):
        symstep.optim.Adam([p])
