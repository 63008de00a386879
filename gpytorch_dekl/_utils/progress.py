"""Progress bars."""

import sys
from collections.abc import Iterable

from tqdm import tqdm


def progress_bar(steps: Iterable[object] | None, progress: bool | None, **options: object) -> tqdm:
    """Return a bar, which by default shows only on a terminal and in a notebook."""
    if progress is None:
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        progress = hasattr(shell, "kernel") or (sys.stderr is not None and sys.stderr.isatty())
    if not progress:
        return tqdm(steps, disable=True)
    from tqdm import auto  # Late, because it warns in a notebook that has no widgets.

    return auto.tqdm(steps, **options)  # type: ignore[call-overload]
