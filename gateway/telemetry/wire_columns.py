"""Two wires side by side, in order of time: the client's on the left, the server's on the right."""

from rich.console import Console, RenderableType
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from gateway.telemetry.caption import Caption

WIDEST = 120
CLIENT_COLOUR, SERVER_COLOUR = "yellow", "cyan"


class WireColumns:
    """Prints messages in two columns, for `eragate demo` and for `--trace`."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._bar, self.line, self.right, self.left = "|-><" if console.options.ascii_only else "│─▶◀"

    def show(self, is_servers: bool, is_sent: bool, words: Caption, note: str = "") -> None:
        """Print a message that the gateway sent or received, on the server's wire or the client's."""
        if is_servers:
            self.row("", self._message(is_sent, words, note, SERVER_COLOUR))
        else:
            self.row(self._message(not is_sent, words, note, CLIENT_COLOUR), "")

    def _message(self, rightwards: bool, words: Caption, note: str, colour: str) -> Table:
        arrow = self.line * 2 + self.right if rightwards else self.left + self.line * 2
        block = Table.grid(padding=(0, 1))
        block.add_column(width=3)
        block.add_column(overflow="fold")
        block.add_row(Text(arrow, colour), Text.assemble((words.title, f"bold {colour}"), (note, "dim")))
        for line in words.details:
            block.add_row("", Text(line))
        return block

    def row(self, left: RenderableType, right: RenderableType) -> None:
        options = self._console.options.update_width((self._console.width - 3) // 2)
        sides = [self._console.render_lines(side, options) for side in (left, right)]
        height = max(map(len, sides))
        bar = Segment(f" {self._bar} ", self._console.get_style("dim"))
        shaped = (Segment.set_shape(side, options.max_width, height) for side in sides)
        for first, second in zip(*shaped, strict=True):
            line = Text.assemble(*((part.text, part.style or "") for part in (*first, bar, *second)))
            line.rstrip()
            self._console.print(line)
