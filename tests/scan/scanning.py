"""An independent statement of a scan, piece by piece in float64, and the comparison with it."""

import copy
import functools

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map, tree_structure

from bench.zoo import CELLS
from rnnprim.torch import Scan, scan

__all__ = ["CELLS"]

X, H = torch.linspace(-2, 2, 24).view(4, 2, 3), torch.linspace(-1, 1, 6).view(2, 3)


class Lambda(nn.Module):
    """A cell of `step(self, x, state)`. Members are modules, values, or shapes of parameters."""

    def __init__(self, step, **members):
        super().__init__()
        self.step = step
        for name, member in members.items():
            is_shape = isinstance(member, tuple)
            setattr(self, name, nn.Parameter(torch.randn(member) / 2) if is_shape else member)

    def forward(self, x, state):
        return self.step(self, x, state)


def plain(cell, x, state, reverse=False):
    ys, times = {}, range(len(tree_leaves(x)[0]))
    for t in reversed(times) if reverse else times:
        result = cell(tree_map(lambda part, t=t: part[t], x), state)
        only_state = tree_structure(result) == tree_structure(state)
        ys[t], state = (tree_leaves(result)[0], result) if only_state else result
    return tree_map(lambda *steps: torch.stack(steps), *(ys[t] for t in times)), state


def pieces(cell, x, state, lengths=None, reset=None, reverse=False):
    """Runs each piece of each row alone."""
    if lengths is None and reset is None:
        return plain(cell, x, state, reverse)
    steps, rows = tree_leaves(x)[0].shape[:2]
    with torch.no_grad():
        blank = tree_map(torch.zeros_like, plain(cell, x, state)[0])
    found = []
    for row in range(rows):
        length = steps if lengths is None else int(lengths[row])
        starts = [t for t in range(length) if t == 0 or (reset is not None and reset[t, row])]
        spans = list(zip(starts, [*starts[1:], length], strict=False))
        last = tree_map(lambda part, row=row: part[row : row + 1], state)
        ys = {length: tree_map(lambda part, n=length: part[n:, :1], blank)}
        for index, (start, stop) in enumerate(spans[::-1] if reverse else spans):
            if index or (not reverse and reset is not None and reset[0, row]):
                last = tree_map(torch.zeros_like, last)
            span = slice(start, stop), slice(row, row + 1)
            ys[start], last = plain(cell, tree_map(lambda p, s=span: p[s], x), last, reverse)
        found.append((tree_map(lambda *parts: torch.cat(parts), *map(ys.get, sorted(ys))), last))
    ys, lasts = zip(*found, strict=True)
    return tree_map(lambda *r: torch.cat(r, 1), *ys), tree_map(lambda *r: torch.cat(r), *lasts)


def assert_close(ours, exact, tolerance=2e-5):
    assert tree_structure(ours) == tree_structure(exact)
    for place, (a, b) in enumerate(zip(tree_leaves(ours), tree_leaves(exact), strict=True)):
        assert a.shape == b.shape and a.is_floating_point() == b.is_floating_point(), place
        a, b = a.detach().double(), b.detach().double()
        assert (a - b).norm() <= tolerance * max(b.norm(), 1), f"tensor {place}"


def agrees(layer, x=X, state=H):
    with torch.no_grad():
        assert_close(layer(x, state), plain(layer.cell, x, state))


def _leaf(tensor, dtype):
    return tensor.detach().to(dtype).requires_grad_() if tensor.is_floating_point() else tensor


def _gradients(results, sources, chosen):
    noise, leaves = torch.Generator().manual_seed(0), tree_leaves(results)
    leaves = leaves if chosen is None else [leaves[place] for place in chosen]
    terms = [(t * torch.randn(t.shape, generator=noise)).sum() for t in leaves]
    sources = [source for source in tree_leaves(sources) if source.requires_grad]
    terms.append(sources[0].flatten()[:0].sum())  # in case no result depends on any
    return torch.autograd.grad(sum(terms), sources, allow_unused=True, materialize_grads=True)


def check(cell, x, state, *, layer=None, chosen=None, tolerance=2e-5, **options):
    """Compares results, with and without autograd, and the gradients of the `chosen` ones."""
    masks = {name: options.pop(name, None) for name in ("lengths", "reset")}
    layer = layer or Scan(cell, **{"strict": True} | options)
    wide = copy.deepcopy(cell).double()
    given, exact = (
        tree_map(lambda t, d=d: _leaf(t, d), (x, state)) for d in (torch.float, torch.double)
    )
    expected = pieces(wide, *exact, **masks, reverse=layer.reverse)

    def turned(nest):
        flips = layer.batch_first and nest is not None
        return tree_map(lambda part: part.transpose(0, 1), nest) if flips else nest

    for trains in False, True:
        with torch.set_grad_enabled(trains):
            y, last = layer(turned(given[0]), given[1], masks["lengths"], turned(masks["reset"]))
        assert_close((turned(y), last), expected, tolerance)
    assert_close(
        _gradients((turned(y), last), [given, [*cell.parameters()]], chosen),
        _gradients(expected, [exact, [*wide.parameters()]], chosen),
        tolerance,
    )
    return layer


def loop(step, xs, state=None, *, steps=None, until=None, strict=False):
    """The plain Python loop, which says what `scan` must give."""
    ys = []
    for t in range(len(tree_leaves(xs)[0]) if steps is None else steps):
        y, state = step(None if xs is None else tree_map(lambda part, t=t: part[t], xs), state)
        ys.append(y)
        if until is not None and until(y, state).all():
            break
    return tree_map(lambda *each: None if each[0] is None else torch.stack(each), *ys), state


def outcome(program, run, sources=()):
    """What `program(run)` gives from a fixed seed, its gradients, and the next random number."""
    torch.manual_seed(1)
    results = program(run)
    leaves = [t for t in tree_leaves(results) if isinstance(t, torch.Tensor)]
    noise = torch.Generator().manual_seed(0)
    terms = [(t * torch.randn(t.shape, generator=noise)).sum() for t in leaves if t.requires_grad]
    slopes = torch.autograd.grad(sum(terms), [*sources], allow_unused=True) if terms else ()
    return results, slopes, [t.requires_grad for t in leaves], torch.rand(1)


def like_the_loop(program, sources=(), strict=True):
    """`program` takes `scan` or the loop. A gradient of None is not taken for one of zero."""
    expected = outcome(program, loop, sources)
    found = outcome(program, functools.partial(scan, strict=strict), sources)
    torch.testing.assert_close(found, expected, rtol=2e-4, atol=2e-5, equal_nan=True)
    return found[0]


def with_a_side_effect(cell):
    """The cell, which now has to run as the Python loop."""
    cell.register_forward_hook(lambda *_, calls=[]: calls.append(None))
    return cell
