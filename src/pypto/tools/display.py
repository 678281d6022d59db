"""Makes a report show itself at a prompt and in a notebook."""

from __future__ import annotations

import html


class Displayed:
    """A mixin for an object whose `str` is a report in columns."""

    def __repr__(self) -> str:
        return str(self).rstrip("\n")

    def _repr_html_(self) -> str:
        """What a notebook shows. It would wrap the long lines of plain text."""
        return f'<pre style="white-space: pre; overflow-x: auto">{html.escape(repr(self))}</pre>'


class Report(Displayed, str):
    """A text that is shown without quotes."""
