"""A list of named passes, and the ways to derive one list from another."""

from __future__ import annotations

from collections.abc import Callable

from rewriter.engine.passes import Pass, Policy
from rewriter.pipeline.job import Job

Work = Callable[[Job], object]


def under(policy: Policy, work: Callable[[Job, Pass], object]) -> Work:
    """Work that runs the job's rule sets under a policy."""
    return lambda job: work(job, job.engine.under(policy))


class Passes:
    def __init__(self, **passes: Work) -> None:
        self._passes, self.names = passes, list(passes)

    def run(self, job: Job) -> Job:
        for work in self._passes.values():
            work(job)
        return job

    def only(self, *names: str) -> Passes:
        return Passes(**{name: self._passes[name] for name in sorted(names, key=self.names.index)})

    def until(self, last: str) -> Passes:
        return self.only(*self.names[: self.names.index(last) + 1])

    def since(self, first: str) -> Passes:
        return self.only(*self.names[self.names.index(first) :])

    def after(self, name: str) -> Passes:
        return self.only(*self.names[self.names.index(name) + 1 :])

    def without(self, *names: str) -> Passes:
        return self.only(*set(self.names) - set(self.only(*names).names))

    def replacing(self, **others: Work) -> Passes:
        return Passes(**self._passes | {name: others[name] for name in self.only(*others).names})

    def following(self, **added: Work) -> Passes:
        """The same list, with more work after each pass that is named."""

        def both(first: Work, second: Work) -> Work:
            return lambda job: (first(job), second(job))

        return self.replacing(**{name: both(self._passes[name], work) for name, work in added.items()})
