"""Any text is either a rule file or a located error. Set FUZZ to the number of tries for a longer run."""

import contextlib
import os
import re

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import model

import rewriter
from rewriter.base.diagnostics import RuleError, Source
from rewriter.ir import schemas
from rewriter.lang import builtins, bundle, tree
from rewriter.lang.files import decode
from rewriter.lang.given import rule_sets
from rewriter.prove.checking import check_sources

TRIES = int(os.environ.get("FUZZ", 200))
seeded = settings(max_examples=TRIES, derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
ENTRIES = [entry for home in bundle.sets().values() for entry in home.entries]
ITEMS = [
    re.findall(r'"[^"\n]*"|[\w.:]*\w|=>|\.\.\.|\S', re.sub("#.*", "", entry.text))
    for entry in ENTRIES
    if entry.kind is not tree.Definition
]
TOKENS = sorted({token for item in ITEMS for token in item if not token.isidentifier()} | {"Grad", "stop", "x", "_"})
MODEL = model("g (float[N, 3] x) => (float[N, 3] y) { t = Exp (x)  y = Neg (t) }")
LEAVES = ["x", "x", "x", "g", "t", "0", "1", "-1", "2", "0.5", "1e30", "inf", "none", "true", "[]", "[0]"]
LEAVES += ["[1,0]", "[[1],[]]", "shape(x)", "dim(x,0)", "int64", "bool", "(x>0)"]
LEAVES += ['""', '"a"', "fn(a){a}", "fn(a,b){(a,b)}", "fn(){x}", "Shape(x)", "SequenceConstruct(x)", "(dim(x,0)>1)"]
SIGNS = ["+", "-", "*", "/", "//", "%", "**", "==", "!=", "<", ">=", "in", "and", "or", "??"]
PRELUDE = bundle.sets()[bundle.PRELUDE].exports
PLACES = ["Grad(t: Exp(@x), g) => HERE", "Grad(t: Exp(@x), g) when HERE => g", "Neg(t: Exp(x)) => { let g = x; HERE }"]
OPERATORS = [name for domain, name in schemas.versions() if not domain]


@st.composite
def calls(draw, parts):
    name = draw(st.sampled_from([*builtins.FUNCTIONS, *PRELUDE, "known", "proved"]) | st.sampled_from(OPERATORS))
    arguments = draw(st.lists(parts, min_size=1, max_size=3))
    if name in OPERATORS and (attributes := list(schemas.history(("", name))[-1].attributes)):
        named = draw(st.lists(st.sampled_from(attributes), max_size=2, unique=True))
        arguments += [f"{key}={draw(parts)}" for key in named]
    return f"{name}({', '.join(arguments)})"


def compound(parts):
    forms = ["-{}", "not {}", "[{}, {}]", "[*({})]", "({})[{}]", "({})[{}:]", "if {} then {} else x"]
    forms += ["[a for a, b in ({})]", "{{ let a, b = {}; a }}", "{{ next x = {}; g }}", "{{ note {}; g }}"]
    forms += ["match ({}) {{ Exp(a) => a, 0 => {} }}", *(f"{{}} {sign} {{}}" for sign in SIGNS)]
    return calls(parts) | st.builds(lambda form, a, b: f"({form.format(a, b)})", st.sampled_from(forms), parts, parts)


EXPRESSIONS = compound(st.recursive(st.sampled_from(LEAVES), compound, max_leaves=3))


@st.composite
def damaged(draw):
    tokens = list(draw(st.sampled_from(ITEMS)))
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(tokens)))
        tokens[at : at + draw(st.integers(0, 2))] = draw(st.lists(st.sampled_from(TOKENS + tokens), max_size=2))
    return " ".join(tokens)


@seeded
@given(st.binary() | st.text().map(str.encode) | damaged().map(str.encode))
def test_any_file_loads_or_gets_a_located_error(data):
    try:
        rule_sets([decode("mine.rules", data)])
    except RuleError as error:
        assert re.match(r"mine\.rules:\d+:\d+: .+\n.*\n *\^+", str(error))


@seeded
@given(EXPRESSIONS, st.sampled_from(PLACES))
def test_any_expression_is_applied_or_refused(expression, place):
    head = place.replace("HERE", expression)
    try:
        result = rewriter.apply(MODEL, rules=[Source("mine.rules", f"rule r: {head};")])
    except rewriter.RewriterError as error:
        assert re.match(r"mine\.rules:1:|no gradient for|nothing to differentiate", str(error))
    else:
        assert "x_grad" in [value.name for value in result.to_proto().graph.output]


@settings(seeded, max_examples=TRIES // 3)
@given(EXPRESSIONS)
def test_any_example_is_checked_or_refused(expression):
    text = f"example {{ let x = normal([2, 3]); let t = Exp(x); let g = normal([3]); {expression} }};"
    with contextlib.suppress(RuleError):
        assert all(error.startswith("mine.rules:1:") for error in check_sources([Source("mine.rules", text)]).errors)
