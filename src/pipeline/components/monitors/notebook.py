"""Progress in Jupyter: one output that is updated in place."""

from html import escape

from IPython.display import DisplayHandle


class NotebookBar:
    def __init__(self) -> None:
        self._handle = DisplayHandle()  # type: ignore[no-untyped-call]
        self._is_shown = False

    def draw(self, done: int, total: int | None, status: str, scores: str) -> None:
        # With no value, a browser shows a bar of unknown length.
        bar = f'<progress value="{done}" max="{total}">' if total else "<progress>"
        text = f"{status}\n{scores}".rstrip()
        style = "display: inline-block; vertical-align: top; margin: 0 1em; background: none"
        html = f'{bar}</progress><pre style="{style}">{escape(text)}</pre>'
        show = self._handle.update if self._is_shown else self._handle.display
        show({"text/html": html, "text/plain": text}, raw=True)  # type: ignore[no-untyped-call]
        self._is_shown = True

    def close(self) -> None:
        """What it last showed stays in the notebook."""
