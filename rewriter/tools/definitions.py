"""The formulas of a family as one onnxscript function, which chooses among them and says what it serves."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Sequence

from rewriter.ir import literals, schemas
from rewriter.ir.facts import Fact
from rewriter.ir.program import all_nodes
from rewriter.lang import tree
from rewriter.tools import catalog, printing
from rewriter.tools.optionals import Family
from rewriter.tools.printing import INDENT, Imports, Names
from rewriter.tools.scripts import Script, is_parameter
from rewriter.tools.specimens import Way


class Definition:
    def __init__(self, family: Family, imports: Imports, without: Sequence[str] = ()) -> None:
        """`without` are tensors among the family's switches, which this function does not take."""
        self.family, self.without = family, without
        self.scripts = {
            chosen: Script(formula, imports, (*family.switches, *family.handed_on))
            for chosen, formula in family.formulas.items()
            if chosen.isdisjoint(without)
        }
        self.switches = [name for name in family.switches if name not in without]
        self.fullest = self.scripts[frozenset(self.switches)]
        self.specimen = self.fullest.specimen
        self.tensors = [leaf.name for leaf in self.specimen.leaves if leaf.name in self.switches]
        """Those on whose presence it branches."""
        self.is_generic = not any(script.on_shapes for script in self.scripts.values())

    def source(self, name: str) -> str:
        results = self.fullest.results
        if self.switches:
            names = Names(taken for script in self.scripts.values() for taken in script.names.taken)
            results = [names.new("chosen") for _ in results]
        lines = self._branches(self.switches, frozenset(), results) if self.switches else self.fullest.lines
        lines = [*printing.docstring(self._description(name)), *lines, f"return {', '.join(results)}"]
        return self.fullest.printer.function(name, self.fullest.parameters(self.without), lines)

    def _branches(self, switches: Sequence[str], chosen: frozenset[str], results: Sequence[str]) -> list[str]:
        call = self.fullest.call
        if not switches:
            script = self.scripts[chosen]
            return [*script.lines, *(f"{new} = {call('Identity', old)}" for new, old in zip(results, script.results))]
        name, *rest = switches
        yes, no = (printing.indented(self._branches(rest, side, results)) for side in (chosen | {name}, chosen))
        return [f"if {self.fullest.test(name)}:", *yes, "else:", *no]

    def shorter(self) -> Iterator[tuple[str, ...]]:
        """A node may omit only what its function just hands on. So each such set needs a function of its own."""
        for count in range(len(self.tensors)):
            yield from itertools.combinations(self.tensors, count + 1)

    @property
    def subject(self) -> str:
        """Which of the nodes that the pattern allows it is for."""
        root, edge = self.specimen.parts[-1], self.specimen.edge
        text = ("" if edge is None else f"input {edge} of ") + schemas.operator_text(*root.operator)
        return text + f" without {' and '.join(self.without)}" * bool(self.without)

    @property
    def conditions(self) -> list[str]:
        each = [[condition.text for condition in script.conditions] for script in self.scripts.values()]
        texts = dict.fromkeys(text for own in (each[-1], *each) for text in own)
        return [text + self._when(text) for text in texts]

    def _when(self, text: str) -> str:
        having = [chosen for chosen, script in self.scripts.items() if any(c.text == text for c in script.conditions)]
        words = [f"with {name}" for name in self.switches if all(name in chosen for chosen in having)]
        words += [f"without {name}" for name in self.switches if not any(name in chosen for chosen in having)]
        return f" ({', '.join(words)})" if words else ""

    @property
    def left_out(self) -> list[str]:
        """What the pattern allows, and the function does not take."""
        return [*self.specimen.omitted, *(s.attribute for s in self.specimen.settings if not is_parameter(s))]

    @property
    def required(self) -> list[str]:
        """The open keywords that the pattern can do without, and the function cannot."""
        settings = (s for s in self.specimen.settings if s.is_open and s.is_optional)
        return [s.name for s in settings if s.default is None and s.value is not None]

    def _description(self, name: str) -> str:
        specimen, span = self.specimen, self.specimen.rule.syntax.span
        lines = [f"Rule {specimen.rule.name} of {os.path.basename(span.source.path)}, for {self.subject}.", ""]
        lines += [INDENT + line for line in catalog.text_of(specimen.rule.syntax).splitlines()]
        if self.conditions:
            lines += ["", "It is specialised, and fails unless:", *(f"- {text}" for text in self.conditions)]
        remarks = [*self._on_optional_parts(name), *self._remarks()]
        return "\n".join([*lines, *(line for remark in remarks for line in ("", remark))])

    def _on_optional_parts(self, name: str) -> Iterator[str]:
        if self.left_out:
            yield f"The rule also takes these, which this function leaves out: {', '.join(self.left_out)}."
        if self.required:
            yield f"These are optional in the rule, but must be given here: {', '.join(self.required)}."
        if self.tensors and not self.without:
            shorter = ", ".join(shorter_name(name, without) for without in self.shorter())
            yield f"Called on arrays, {' or '.join(self.tensors)} may be None. In a model or a script, use {shorter}."

    def _remarks(self) -> Iterator[str]:
        specimen, program = self.specimen, self.fullest.formula.trace.program
        parts = list(tree.walk(specimen.rule.pattern))
        if specimen.parts[1:]:
            yield f"Inner nodes: {', '.join(schemas.operator_text(*part.operator) for part in specimen.parts[:-1])}."
        if any(isinstance(part, tree.OneOf) and part.values[1:] for part in parts):
            for leaf in (leaf for leaf in specimen.leaves if leaf.way is Way.LITERAL):
                yield f"{leaf.name} is the constant {literals.shown([*((leaf.fact or Fact()).content or ())])}."
        for attribute in (attribute for part in specimen.parts for attribute in part.others):
            yield f"The attribute {attribute.name} is that of the node it was compiled for."
        if any(program.signature(node).is_random for node in all_nodes(program.graph)):
            yield "It draws random numbers of its own, which are not those of a forward pass."
        if specimen.guarded:
            yield "The guard was decided when compiling. What it asks about other nodes or names is not checked."
        if custom := {n.op_type for n in all_nodes(program.graph) if program.signature(n).schema is None}:
            yield f"It uses {', '.join(sorted(custom))}, and so runs only in a model, on a runtime that has the kernel."


def shorter_name(name: str, without: Sequence[str]) -> str:
    return "_".join([name, "without", *without])
