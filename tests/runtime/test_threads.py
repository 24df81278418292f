"""Steps beside other threads, and beside forked processes."""

from concurrent.futures import ThreadPoolExecutor

import torch
from support import (
    assert_close,
    clones,
    parameters,
)

import symstep


def test_two_optimizers_in_two_threads():
    def train(package):
        def plain(w, g, s, *, lr=1e-3):
            return w - lr * g

        params = clones(start)
        optimizer = (
            package.SGD(params, lr=1e-3)
            if package
            else symstep.Optimizer(params, symstep.rule(plain))
        )
        for _ in range(100):
            for p in params:
                p.grad = p.detach().sin()
            optimizer.step()
        return params

    start = parameters([(300, 300), (7,)], torch.float64)
    with ThreadPoolExecutor(2) as pool:
        for params in pool.map(train, [None, symstep.optim]):
            assert_close(params, train(torch.optim))


def test_forked_loader_workers():
    (p,) = parameters([(100_000,)])
    optimizer, before = symstep.optim.SGD([p], lr=1), p.detach().clone()
    loader = torch.utils.data.DataLoader(
        torch.ones(2, len(p)), num_workers=2, multiprocessing_context="fork"
    )
    for _ in range(2):
        for batch in loader:
            p.grad = batch[0]
            optimizer.step()
    assert_close([p], [before - 4])
