"""Long work that says where it can pause. A function that returns `Steps` does nothing until they are run."""

from collections.abc import Generator
from typing import TypeVar

T = TypeVar("T")

Steps = Generator[None, None, T]
"""Yields before each pass over a whole message. Run it with `at_once`, or with `turns.in_turns`."""


def at_once(steps: Steps[T]) -> T:
    try:
        while True:
            next(steps)
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]
