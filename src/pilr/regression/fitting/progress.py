"""The display that a fit shows while it runs."""

import importlib.util
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from pilr import report

#: With "auto", a fit is shown once it has taken this many seconds, which is when one begins to wonder about it.
DELAY = 3.0


def _is_notebook() -> bool:
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


def _is_watched() -> bool:
    """Whether stderr is a terminal or a notebook. It may be missing, closed, or anything with a `write`."""
    try:
        return _is_notebook() or sys.stderr.isatty()
    except (AttributeError, ValueError):
        return False


class _Display:
    """Counts ticks. tqdm takes longer to import than a small fit does, so it waits for the delay too."""

    def __init__(self, delay: float, leave: bool) -> None:
        self.delay = delay
        self.leave = leave
        self.start = time.time()  # tqdm's clock
        self.count = 0
        self.bar: Any = None

    def open(self) -> None:
        # tqdm.auto would warn in a notebook without widgets, where text serves.
        has_widgets = _is_notebook() and importlib.util.find_spec("ipywidgets") is not None
        tqdm = importlib.import_module("tqdm.notebook" if has_widgets else "tqdm").tqdm
        self.bar = tqdm(desc="fitting", unit=" factorisations", miniters=1, delay=self.delay, leave=self.leave)
        self.bar.start_t = self.bar.last_print_t = self.start

    def tick(self) -> None:
        self.count += 1
        if self.bar is None and time.time() - self.start >= self.delay:
            self.open()
        if self.bar is not None and not self.bar.disable:  # as by TQDM_DISABLE
            is_new = self.bar.postfix != (stage := report.stage_name())
            self.bar.set_postfix_str(stage, refresh=False)
            if not self.bar.update(self.count - self.bar.n) and is_new:
                self.bar.refresh()

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()


@contextmanager
def progress(verbose: Any) -> Iterator[Callable[[], object]]:
    """The function to call after each factorisation. The display of "auto" is erased at the end."""
    is_auto = isinstance(verbose, str)
    if is_auto and verbose != "auto":
        raise ValueError(f"verbose must be True, False or 'auto', got {verbose!r}")
    if not (_is_watched() if is_auto else verbose):
        yield lambda: None
        return
    with closing(_Display(DELAY if is_auto else 0.0, leave=not is_auto)) as display:
        if not is_auto:
            display.open()
        yield display.tick
