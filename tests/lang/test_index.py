"""The lazy index of the bundled files, held against a full parse."""

import collections

import pytest

from rewriter.ir import schemas
from rewriter.lang import builtins, bundle, samples, tree
from rewriter.lang.checks import Checker
from rewriter.lang.library import Declarations, bundled_definition, check_item
from rewriter.lang.parser import parse
from rewriter.lang.rules import compile_rule

INDEX = bundle.index()


@pytest.fixture(scope="module")
def items():
    return [item for source in INDEX.sources for item in parse(source)]


def of(kind, items):
    return [item for item in items if isinstance(item, kind)]


@pytest.mark.parametrize("kind", [tree.Rule, tree.Definition, tree.Operator])
def test_no_name_is_taken_twice(items, kind):
    assert [name for name, count in collections.Counter(i.name for i in of(kind, items)).items() if count > 1] == []


def test_no_definition_hides_a_builtin():
    assert set(INDEX.definitions) & {*builtins.FUNCTIONS, *builtins.CONSTANTS, *samples.FUNCTIONS} == set()


def test_the_index_holds_the_same_items(items):
    assert [entry.item for entry in INDEX.rules.values()] == of(tree.Rule, items)
    assert [entry.item for entry in INDEX.examples] == of(tree.Example, items)
    assert {name: entry.item for name, entry in INDEX.definitions.items()} == {
        item.name: item for item in of(tree.Definition, items)
    }
    assert {key: entry.item for key, entry in INDEX.operators.items()} == {
        schemas.operator_id(item.name): item for item in of(tree.Operator, items)
    }


def test_the_index_files_each_rule_under_its_kind_and_operators(items):
    expected = collections.defaultdict(list)
    for rule in (compile_rule(item, True, bundled_definition) for item in of(tree.Rule, items)):
        for operator in rule.operators:
            expected[rule.kind, operator].append(rule.name)
    assert INDEX.by_operator == expected


def test_every_item_passes_the_static_checks_and_every_priority_names_a_rule(items):
    checker = Checker(bundled_definition, lambda: INDEX.definitions, Declarations())
    for item in items:
        check_item(checker, compile_rule(item, True, bundled_definition) if isinstance(item, tree.Rule) else item)
    assert {name.text for rule in of(tree.Rule, items) for name in rule.over} - set(INDEX.rules) == set()
