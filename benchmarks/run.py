"""Prints the ratios of docs/performance.md: python benchmarks/run.py [NET... | rewriter | rewrite]. Linux only."""

import argparse

import patterns
import rewriting
import steps


def main() -> None:
    everything = [*steps.NETS, "rewriter", "rewrite"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(everything)} (default: all)")
    parser.add_argument("--rounds", type=int, default=9, help="turns that each contender gets")
    options = parser.parse_args()
    parts = options.parts or everything
    if unknown := set(parts) - set(everything):
        parser.error(f"unknown part {', '.join(sorted(unknown))}")
    if nets := [net for net in steps.NETS if net in parts]:
        steps.report(nets, options.rounds)
    if "rewriter" in parts:
        rewriting.report()
    if "rewrite" in parts:
        patterns.report()


if __name__ == "__main__":
    main()
