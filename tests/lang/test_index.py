"""The lazy index of the bundled files, held against a full parse."""

import collections

import pytest

from rewriter.lang import builtins, bundle, samples, settings, tree
from rewriter.lang.checks import checked
from rewriter.lang.parser import parse
from rewriter.lang.rules import reachable

SETS = bundle.sets()
each_set = pytest.mark.parametrize("home", SETS.values(), ids=SETS)


@pytest.mark.parametrize("kind", [tree.Rule, tree.Operator, tree.Setting])
def test_no_public_name_is_taken_twice(kind):
    names = collections.Counter(item.name for home in SETS.values() for item in home.items(kind))
    assert [name for name, count in names.items() if count > 1] == []


@each_set
def test_no_definition_hides_a_builtin_or_an_imported_one(home):
    assert set(home.definitions) & {*builtins.FUNCTIONS, *builtins.CONSTANTS, *samples.FUNCTIONS} == set()
    visible = [*home.definitions, *(name for other in home.imports if other is not home for name in other.exports)]
    assert len(set(visible)) == len(visible)


@each_set
def test_the_index_holds_the_same_items_and_they_pass_the_static_checks(home):
    assert checked(home).items() == parse(home.sources[0])


@each_set
def test_the_index_files_each_rule_under_its_kind_and_operators(home):
    expected = collections.defaultdict(list)
    for rule in home.rules.values():
        for operator in rule.operators:
            expected[rule.kind, operator].append(rule.name)
    assert home.by_operator == expected


@each_set
def test_each_import_is_used(home):
    parts = [part for item in home.items() for part in reachable(item, lambda name: None)]
    names = {part.name for part in parts if isinstance(part, tree.Call | tree.Variable)}
    beaten = {other.home for rule in home.rules.values() for other in home.beaten_by(rule)}
    imported = [SETS[item.name] for item in home.items(tree.Import)]
    assert [other.name for other in imported if other not in beaten and names.isdisjoint(other.exports)] == []


def test_the_settings_that_become_flags_are_the_declared_ones():
    assert settings.bundled() == {setting.name: setting for home in SETS.values() for setting in home.settings}
