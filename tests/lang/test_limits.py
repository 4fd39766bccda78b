"""A rule that asks for too much is refused, at its place, before it gets it."""

import pytest
from support import model

import rewriter
from rewriter.base.diagnostics import RuleError, Source

NEG = model("g (float[N] x) => (float[N] y) { y = Neg (x) }")
DOUBLED = "fold(fn(a, _) { [a, a] }, [1], range(60))"


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("range(10000000000)", "at most 100,000 entries"),
        ("[0] * 10000000000", "at most 100,000 entries"),
        ('"ab" * 10000000000', "at most 100,000 entries"),
        ("fold(fn(a, _) { a + a }, [1], range(60))", "at most 100,000 entries"),
        ("fold(fn(a, _) { [*a, *a] }, [1], range(60))", "at most 100,000 entries"),
        (f"x + {DOUBLED}", "at most 100,000 entries"),
        (f"{DOUBLED} == {DOUBLED}", "steps of work"),
        (f"known({DOUBLED})", "at most 100,000 entries"),
        ("[0 for a in range(9999) for b in range(9999)]", "steps of work"),
        ("[tensor(big) for big in [range(90000)] for _ in range(9999)]", "steps of work"),
        ("[x + big for big in [[[0.5] * 9000]] for _ in range(9999)]", "steps of work"),
        ("[known(big) for big in [range(90000)] for _ in range(99999)]", "steps of work"),
        ("[str(big) for big in [[[range(9)] * 9] * 9] for _ in range(99999)]", "steps of work"),
        ("fold(fn(t, _) { Sin(t) }, x, range(99999))", "steps of work"),
        ("9 ** 9 ** 9", "too large"),
        ("fold(fn(a, _) { a * a }, 3, range(99))", "too large"),
        ("fold(fn(a, _) { a * a }, dim(x, 0), range(99))", "limit of 500 terms"),
        ("fold(fn(a, _) { a // 2 + a % 3 + 1 }, dim(x, 0), range(99))", "too complex"),
        ("forever(0)", "nested more than 64 deep"),
        ("branching(0)", "steps of work"),
        ("Split(x, outputs=10000000000)", "cannot have"),
        ("-" * 5000 + "x", "nested more than 100"),
        ("[" * 5000 + "]" * 5000, "nested more than 100"),
        ("x" + " + x" * 5000, "nested more than 100"),
        ("[0 " + "for a in [1] " * 2000 + "]", "nested more than 100"),
        ("1" * 5000, "too large or too long"),
    ],
    ids=lambda text: text[:40],
)
def test_limits(expression, message):
    rules = f"""
        def forever(n) = forever(n + 1);
        def branching(n) = if n > 50 then 0 else branching(n + 1) + branching(n + 1);
        rule r: Neg(x) => {expression};
    """
    with pytest.raises(RuleError, match=message):
        rewriter.apply(NEG, rules=[Source("mine.rules", rules)], no_grad=True)
