"""Shows how long work is going, on a terminal only."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import TypeVar

QUIET_SECONDS = 1.0
"""Work that ends sooner shows nothing."""

Item = TypeVar("Item")


def _on_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # there is no standard error, or it is closed
        return False


@contextlib.contextmanager
def meter(label: str, total: int | None = None, unit: str = "node") -> Iterator[Callable[[int], object]]:
    """Gives a function that takes the amount just done. The bar is wiped at the end."""
    if not _on_terminal():
        yield lambda amount: None
        return
    from tqdm import tqdm

    with tqdm(desc=label, total=total, unit=unit, unit_scale=True, delay=QUIET_SECONDS, leave=False) as bar:
        yield bar.update


def track(items: Iterable[Item], label: str, total: int | None = None, unit: str = "node") -> Iterable[Item]:
    """The same items, counted as they are taken."""
    if not _on_terminal():
        return items

    def counting() -> Iterator[Item]:
        with meter(label, len(items) if total is None and isinstance(items, Sized) else total, unit) as advance:
            for item in items:
                yield item
                advance(1)

    return counting()
