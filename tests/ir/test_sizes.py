"""Symbolic sizes: every simplification holds for all values, and the emitted code computes them."""

import operator
import random

import numpy as np
import pytest
from support import model, rules_file, run

import rewriter
from rewriter.ir import sizes

OPERATIONS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, sizes.minimum, sizes.maximum]


def evaluate(size, values):
    if isinstance(size, int):
        return size
    return sum(
        factor * sizes.product(atom_value(a, values) for a in monomial) for monomial, factor in size.terms.items()
    )


def atom_value(atom, values):
    if atom.key in values:
        return values[atom.key]
    first, *rest = (evaluate(operand, values) for operand in atom.operands)
    return first // rest[0] if atom.kind == "//" else max(first, 0)


@pytest.mark.parametrize("seed", range(5))
def test_arithmetic_agrees_with_integers(seed):
    rng = random.Random(seed)
    for _ in range(100):
        values = {"n": rng.randint(0, 6), "m": rng.randint(0, 6), "e": rng.randint(-6, 6)}
        pool = [(sizes.unknown(name, "entry" if name == "e" else "axis"), value) for name, value in values.items()]
        pool += [(number, number) for number in rng.sample(range(-3, 6), 3)]
        for _ in range(6):
            (a, x), (b, y), operation = rng.choice(pool), rng.choice(pool), rng.choice(OPERATIONS)
            if y == 0 and operation in (operator.floordiv, operator.mod):
                continue
            size, expected = operation(a, b), operation(x, y)
            assert evaluate(size, values) == expected, (operation, a, b, values)
            assert expected >= 0 or not sizes.never_negative(size)
            pool.append((size, expected))


def test_a_symbol_may_be_one_when_it_broadcasts():
    n, m = sizes.unknown("n", "axis"), sizes.unknown("m", "axis")
    assert (sizes.broadcast([n, 1]), sizes.broadcast([n, 4]), sizes.broadcast([n, n])) == (n, 4, n)
    assert sizes.broadcast([n, m]) not in (n, m)
    assert sizes.broadcast([m, sizes.broadcast([n, m])]) == sizes.broadcast([n, m])


def test_sizes_are_computed_when_the_model_runs(tmp_path):
    rule = """rule r: Neg(x) => { let n, m = shape(x);
        x * 0 + cast((n - 5) // 2 + 10 * ((n - m) % 3) + 100 * max(n, m) + 1000 * select(n == m, 1, 2), x) };"""
    forward = model("g (float[N, M] x) => (float[N, M] y) { y = Neg(x) }")
    result = rewriter.apply(forward, rules=rules_file(tmp_path, rule), no_grad=True)
    for n, m in [(1, 1), (2, 6), (7, 3)]:
        expected = (n - 5) // 2 + 10 * ((n - m) % 3) + 100 * max(n, m) + 1000 * (1 if n == m else 2)
        assert (run(result, x=np.ones((n, m), np.float32))["y"] == expected).all()
