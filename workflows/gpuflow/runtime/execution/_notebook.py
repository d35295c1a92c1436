"""Messages and progress bars for Jupyter. They need no widgets, and survive in a saved notebook."""

import re
import sys
from html import escape
from typing import Any

from tqdm import tqdm


def is_active() -> bool:
    """Whether this process is a notebook's kernel."""
    shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    return getattr(shell, "kernel", None) is not None


def say(message: str) -> None:
    """Show a line, with its links clickable."""
    linked = re.sub(
        r"https?://[^\s,]+", r'<a href="\g<0>" target="_blank">\g<0></a>', escape(message)
    )
    _display(linked, message)


class Bar(tqdm):  # type: ignore[type-arg]
    """Redraws one output in place, from any thread, even while other cells run."""

    _output: Any = None

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        """Draw the present state."""
        state: dict[str, Any] = {**self.format_dict, "ncols": 0}
        text = self.format_meter(**state)
        bar = f'<progress value="{self.n}" max="{self.total or 1}"></progress> {escape(text)}'
        self._output = _display(bar, text, self._output)


def _display(html: str, text: str, output: Any = None) -> Any:
    bundle = {"text/html": f"<div>{html}</div>", "text/plain": text}
    if output is None:
        return sys.modules["IPython.display"].display(bundle, raw=True, display_id=True)
    output.update(bundle, raw=True)
    return output
