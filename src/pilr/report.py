"""What a fit chose, tried and found. Every layer writes to the report of the fit that is running in its thread."""

import itertools
import sys
import time
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

UNRECORDED = "not recorded by the version that made this fit"


@dataclass
class Stage:
    """The seconds spent on one part of a fit, and the routes that answered during it."""

    seconds: float = 0.0
    routes: list[str] = field(default_factory=list)


@dataclass(repr=False)
class Report:
    """The account of one fit. Print it, or read its attributes.

    Attributes
    ----------
    route : str
        The route of the final solve, or "adam".
    passed_over : dict
        Why each route that would have come first was not taken.
    outcome : str
        How the search ended, as a sentence.
    steps : int
        Newton steps, those towards the start included, or Adam's epochs.
    starts : list of str
        The starting points that were tried. A linear fit needs none.
    stages : dict
        For each stage, its `seconds` and the `routes` that it used.
    notes, warnings : list of str
        What was decided on the way, and every warning that the fit gave.
    """

    route: str = ""
    passed_over: dict[str, str] = field(default_factory=dict)
    outcome: str = ""
    steps: int = 0
    starts: list[str] = field(default_factory=list)
    stages: dict[str, Stage] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def unrecorded(cls, solver: str, steps: int) -> "Report":
        """For a model that was stored by a pilr that made no reports."""
        return cls(solver, outcome=UNRECORDED, steps=steps)

    @property
    def seconds(self) -> float:
        """The time of the whole fit."""
        return sum(stage.seconds for stage in self.stages.values())

    def __repr__(self) -> str:
        refusals = itertools.groupby(self.passed_over, self.passed_over.get)
        times = [
            f"{name:<10} {stage.seconds:8.3f}  {', '.join(stage.routes)}".rstrip()
            for name, stage in self.stages.items()
        ]
        sections = {
            "Route": [self.route],
            "Passed over": [f"{', '.join(names)}: {reason}" for reason, names in refusals],
            "Starts": self.starts,
            "Outcome": [self.outcome],
            "Steps": [str(self.steps)] if self.steps else [],
            "Seconds": times and [*times, f"{'total':<10} {self.seconds:8.3f}"],
            "Notes": self.notes,
            "Warnings": self.warnings or ["none"],
        }
        return "\n".join(
            f"{'' if k else title:<13}{line}" for title, lines in sections.items() for k, line in enumerate(lines)
        )


_report: ContextVar[Report | None] = ContextVar("report", default=None)
_stage: ContextVar[Stage | None] = ContextVar("stage", default=None)
_collected: ContextVar[list[tuple[str, type[Warning]]] | None] = ContextVar("collected", default=None)


@contextmanager
def collecting() -> Iterator[list[tuple[str, type[Warning]]]]:
    """The messages and the categories of the warnings that pilr would give inside, in this thread alone."""
    token = _collected.set(found := list[tuple[str, type[Warning]]]())
    try:
        yield found
    finally:
        _collected.reset(token)


@contextmanager
def recording() -> Iterator[Report]:
    """A new report, to which all that runs inside writes."""
    report = Report()
    outer_report = _report.set(report)
    outer_stage = _stage.set(None)
    try:
        yield report
    finally:
        _report.reset(outer_report)
        _stage.reset(outer_stage)


def current() -> Report:
    """The report being written. Outside a fit it is one that nobody reads."""
    return _report.get() or Report()


@contextmanager
def stage(name: str) -> Iterator[None]:
    """Count the time spent inside under this name, and not under that of a stage around it."""
    outer = _stage.get()
    inner = current().stages.setdefault(name, Stage())
    start = time.perf_counter()
    token = _stage.set(inner)
    try:
        yield
    finally:
        _stage.reset(token)
    spent = time.perf_counter() - start
    inner.seconds += spent
    if outer is not None:
        outer.seconds -= spent


def stage_name() -> str:
    """That of the present stage; empty outside any."""
    return next((name for name, one in current().stages.items() if one is _stage.get()), "")


def used(route: str) -> None:
    """Note that a route gave an answer in the present stage."""
    if (now := _stage.get()) is not None and route not in now.routes:
        now.routes.append(route)


def note(sentence: str) -> None:
    """Record a decision that the user may want to know, but need not act on."""
    if sentence not in (notes := current().notes):
        notes.append(sentence)


def warn(message: str, category: type[Warning]) -> None:
    """A warning that names the user's line, with a copy for the report, which the user's filters do not silence."""
    if (collected := _collected.get()) is not None:
        collected.append((message, category))
        return
    if (line := f"{category.__name__}: {message}") not in (given := current().warnings):
        given.append(line)
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    inner = itertools.takewhile(lambda name: name.partition(".")[0] in ("pilr", "contextlib", "functools"), modules)
    warnings.warn(message, category, stacklevel=1 + len(list(inner)))
