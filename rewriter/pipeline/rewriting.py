"""`rewrite`: only the given forward rules run, and all else in the model stays as it is."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from rewriter.base.diagnostics import ModelError, OptionError, RuleError, counted, listed
from rewriter.base.garbage import no_collecting
from rewriter.engine import worklist
from rewriter.engine.passes import Pass, Policy
from rewriter.engine.upgrade import upgrade
from rewriter.io import loading, saving
from rewriter.ir import inference, ordering, schemas
from rewriter.ir.builder import NEW_OPERATOR
from rewriter.ir.program import all_nodes
from rewriter.lang import given
from rewriter.lang.library import Library
from rewriter.lang.rules import Rule
from rewriter.lang.rulesets import RuleSet
from rewriter.pipeline import finishing, interface, opening, opsets, raising, slips
from rewriter.pipeline.calls import Variants
from rewriter.pipeline.folding import Folder
from rewriter.pipeline.job import Job, new_engine
from rewriter.pipeline.keeping import Keeper
from rewriter.pipeline.options import Options
from rewriter.pipeline.raising import NeedsOpset
from rewriter.pipeline.report import Report
from rewriter.runtime import loadable
from rewriter.transforms import blockers
from rewriter.transforms.phases import FINISH, PREPARE, UPGRADE

PHASES = (PREPARE, FINISH)


def rewritten(model: loading.ModelLike, sets: Sequence[RuleSet]) -> Job:
    if not sets:
        raise OptionError("rewrite needs rules; give a .rules file, a folder of them, a pack or a RuleSet")
    need = NeedsOpset(0, "")
    with no_collecting():
        while True:  # each round asks for a later opset
            try:
                return _whole(loading.load(model), Library(sets), need)
            except NeedsOpset as raised:
                later = raised
            except RuleError as error:
                if (opset := error.fault.later_opset if error.fault else None) is None:
                    raise
                if error.code != NEW_OPERATOR and loadable.opset(opset) < opset:  # more likely, the rule has a slip
                    raise
                later = NeedsOpset(opset, error.rules[0])
            is_given = any(later.rule in home.rules for home in sets)  # or else it only brought a node along
            need = NeedsOpset(later.opset, later.rule if is_given else need.rule)


def _whole(model: ir.Model, library: Library, need: NeedsOpset) -> Job:
    opset, nodes = model.opset_imports[""], list(all_nodes(model.graph))
    model.meta[saving.SOURCES] = [*saving.sources(model), *given.paths(library.given)]
    if need.opset:
        if model.ir_version < schemas.OVERRIDABLE_FROM:
            model.graph.inputs[:] = [value for value in model.graph.inputs if not value.is_initializer()]
        model.ir_version = max(model.ir_version, opsets.oldest_ir_version(need.opset), schemas.OVERRIDABLE_FROM)
    forward = library.only(_runs)

    def is_wanted(node: ir.Node) -> bool:
        return bool(need.opset) or any(Pass(forward, policy).candidates(node) for policy in PHASES)

    variants = Variants(model, is_wanted)
    operators = {(node.domain, node.op_type) for node in nodes} | variants.operators()
    job = _Graph(model, library, need.opset, variants).run()
    variants.settle()
    if need.opset:
        _report_opset(job, opset, need.rule, variants)
    job.operators, job.report.kind, job.report.nodes_before = operators, "rewrite", len(nodes)
    finishing.summarise(job)
    fired = {firing.rule for firing in job.engine.trace}
    if others := [rule.name for rule in library.given_rules if not _runs(rule) and rule not in fired]:
        verb = "need" if len(others) > 1 else "needs"
        job.note(
            "needs-apply", f"{counted(len(others), 'rule')} {verb} `apply`, and did not run: {listed(others)}", others
        )
    idle = slips.of_idle_rules(job, [policy.phase for policy in PHASES])
    job.report.warnings += [*slips.of_names(job), *(message for message in idle if message.rules[0] not in others)]
    return job


def _runs(rule: Rule) -> bool:
    """Of the bundled rules, only those that spell out an operator of our own, as `pullback` may emit one."""
    if rule.question or rule.kind not in (policy.phase for policy in PHASES):
        return False
    if any(schemas.is_marker(*key) for key in rule.operators):
        return False
    return not rule.trusted or all(domain == schemas.MARKER_DOMAIN for domain, _ in rule.operators)


def _report_opset(job: Job, before: int, rule: str, variants: Variants) -> None:
    model, opset = job.program.model, job.program.opset
    if model.meta.get(saving.TRAINING_INFO):
        raise ModelError(
            f"rule {rule} needs opset {opset}, and a model with training_info cannot be raised from {before}; "
            "lower its training step first, with `rewriter apply`",
            rules=[rule],
        )
    job.note("opset", f"raised the opset from {before} to {opset}, which rule {rule} needs", [rule])
    if (newest := loadable.opset(opset)) < opset:
        job.warn(
            "opset", f"rule {rule} needs opset {opset}, but {loadable.runtime_name()} loads up to {newest}", [rule]
        )
    if dropped := variants.drop_uncalled():
        job.note("opset", f"nothing calls these functions of the old opset, so they are left out: {listed(dropped)}")


@dataclass
class _Graph:
    """The work on the main graph or, under an `outer` job, on the body of a function."""

    model: ir.Model
    library: Library
    least: int
    variants: Variants
    outer: Job | None = None
    changed: bool = False
    _outdated: dict[ir.Node, int] = field(default_factory=dict)
    _knows_more: bool = False

    def run(self) -> Job:
        is_older, keeper = self.model.opset_imports[""] < self.least, Keeper(self.model)
        self.job = job = self._new_job()
        engine, program, fired = job.engine, job.program, len(job.engine.trace)
        self._folder = Folder(job, may_store=self.outer is None)
        keeper.hold(program)
        opening.infer(program)
        if is_older:
            upgrade(engine, Pass(self.library, UPGRADE, self._after), ordering.in_order(program))
            keeper.pass_on_names(program)
        self._outdated = raising.outdated(engine) if program.opset < schemas.OLDEST_TARGET else {}
        for policy in PHASES:
            self._settle(policy)
        blockers.raise_if_blocked(engine)  # a rule may have called `pullback`
        called = self.variants.specialise(
            program, ordering.unread(program) if self.model.functions else (), self._inner
        )
        self.changed = is_older or called or len(engine.trace) > fired
        self._publish()
        keeper.restore(program, may_store=self.outer is None)
        return job

    def _new_job(self) -> Job:
        options, graph = Options(no_grad=True), self.model.graph
        engine = new_engine(self.model, self.library, options, least=self.least)
        engine.op.in_place = True
        if self.outer is not None:  # one record for the whole model
            whole = self.outer.engine
            engine.trace, engine.tried, engine.origins = whole.trace, whole.tried, whole.origins
            engine.op.notes, engine.op.options_read = whole.op.notes, whole.op.options_read
            engine.most_firings = whole.most_firings
        return Job(
            engine, options, list(graph.inputs), list(graph.outputs), self.outer.report if self.outer else Report()
        )

    def _inner(self, body: ir.Model) -> bool:
        inner = _Graph(body, self.library, self.least, self.variants, self.outer or self.job)
        inner.run()
        return inner.changed

    def _settle(self, policy: Policy) -> None:
        """A replacement may be better known than what it replaced, and then more rules may fit further on."""
        engine, program = self.job.engine, self.job.program
        rules = self.library.only(_runs)
        ranks = {rule.rank for rule in rules.given_rules if rule.kind == policy.phase}
        while ranks or any(node.domain == schemas.MARKER_DOMAIN for node in program.emitted):
            self._knows_more = False
            worklist.run(engine, Pass(rules, dataclasses.replace(policy, defers=len(ranks) > 1), self._after))
            if not self._knows_more:
                return
            for node in ordering.in_order(program):
                if node.graph is program.graph and node in program.native and node not in program.retired:
                    inference.infer(program, node)

    def _after(self, rule: Rule, matched: Sequence[ir.Node], emitted: Sequence[ir.Node]) -> None:
        program = self.job.program
        if needed := max(self._outdated.get(node, 0) for node in matched):
            raise NeedsOpset(needed, rule.name)
        raising.check(self.job.engine, rule, self._folder.fold(rule, emitted))
        for old in matched[0].outputs:
            before, after = program.fact(old), program.fact(program.current(old))
            self._knows_more |= any(a is None and b is not None for a, b in zip(before, after))

    def _publish(self) -> None:
        job, program = self.job, self.job.program
        added = program.graph.inputs[len(job.inputs) :]
        if self.outer is not None and (added or program.updates or program.exposed):
            raise ModelError(
                "a rule adds an input or an output inside a function of the model, which `rewrite` keeps as it is; "
                "use `rewriter apply --no-grad`, which inlines functions"
            )
        for value in added:
            interface.declare(program, value)
        interface.add_next_values(job)
        interface.add_exposed(job)
