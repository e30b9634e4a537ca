"""Shows long work on standard error, with the time that remains."""

import contextlib
from collections.abc import Callable, Iterator

_FORMAT = "[{n}/{total}] {desc}, {elapsed} so far, {remaining} left"


@contextlib.contextmanager
def progress_line(is_shown: bool) -> Iterator[Callable[[str, int, int], None]]:
    """Gives a function of a step's name, the steps done and their total. A new total restarts the clock."""
    from tqdm import tqdm  # It comes with huggingface_hub.

    line = None

    def show(step: str, done: int, total: int) -> None:
        nonlocal line
        if line is None:
            line = tqdm(desc=step, total=total, bar_format=_FORMAT, leave=False, miniters=0, smoothing=0)
        elif total != line.total or done < line.n:
            line.reset(total)
        line.set_description_str(step, refresh=False)
        line.update(done - line.n)

    try:
        yield show if is_shown else lambda *_: None
    finally:
        if line is not None:
            line.close()
