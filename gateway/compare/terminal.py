"""The findings in a terminal. Whatever a server wrote goes in as `Text`, never as markup."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from rich import box, progress
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from gateway.compare.excerpt import Excerpt, excerpts, grouped
from gateway.compare.findings import KINDS, ComparisonFindings, StepFindings, effect_of, some_of
from gateway.compare.study import ReportProgress
from gateway.telemetry.caption import printable

_REDRAWS = 50
_LINE_SECONDS = 15
"""A pipe can show no bar, so it gets a line of progress this often."""
_SHOWN_A_STEP = 10
_VALUE_CHARACTERS = 240
_TOOLS_NAMED = 8
_TONES = {"good": "bold green", "unproven": "bold yellow", "bad": "bold red"}


@contextmanager
def progress_bar() -> Iterator[ReportProgress]:
    console = Console(stderr=True)
    columns = (
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.description}", markup=False),
    )
    # Drawn between runs, not by a thread that would take time from the one being measured.
    with progress.Progress(
        *columns, console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    ) as bar:
        task, last_line = bar.add_task(""), monotonic()

        def advance(doing: str, done: int, total: int) -> None:
            nonlocal last_line
            if bar.disable and monotonic() - last_line >= _LINE_SECONDS:
                last_line = monotonic()
                console.print(Text(f"{done} of {total} runs done, now: {printable(doing)}"))
            due = done * _REDRAWS // total != (done - 1) * _REDRAWS // total
            bar.update(task, description=printable(doing), completed=done, total=total, refresh=due)

        yield advance


def show(findings: ComparisonFindings, console: Console) -> None:
    for label, arm, colour in (("A", findings.a, "yellow"), ("B", findings.b, "cyan")):
        console.print(
            Text.assemble((label, f"bold {colour}"), f"  {arm.version}  {printable(arm.description)}")
        )
    console.print(Text(findings.route))
    for table in (_answer(findings), _trials(findings), _behaviour(findings), _latency(findings)):
        if table.row_count:
            console.print()
            console.print(table)
    for step in findings.steps:
        if step.differences:
            _show_differences(step, console)
    console.print()
    console.print(findings.verdict, style=_TONES[findings.tone])
    console.print(findings.set_aside, style="dim")
    for sentence in findings.gaps(_TOOLS_NAMED):
        console.print(Text(sentence))


def _answer(findings: ComparisonFindings) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    table.add_row(Text("Moving from A to B", "bold"))
    for (title, claims), colour in zip(
        findings.answer.parts.items(), ("green", "red", "default"), strict=True
    ):
        for number, line in enumerate([it.text for it in claims] or ["Nothing that was measured."]):
            table.add_row(Text("" if number else f"  {title}", f"bold {colour}"), Text(line))
    return table


def _trials(findings: ComparisonFindings) -> Table:
    table = Table(box=box.HORIZONTALS, show_edge=False, pad_edge=False, show_lines=True)
    for title in ("Trial", *(findings.trials[0].results if findings.trials else ())):
        table.add_column(title, overflow="fold")
    for trial in findings.trials:
        cells = [(it.words, it.reason) for it in trial.results.values()]
        notes = [(trial.name, f"Step: {trial.step}" if trial.step else ""), *cells]
        table.add_row(
            *(Text.assemble(text, (note and f"\n{printable(note)}", "dim")) for text, note in notes)
        )
    return table


def _table(*columns: str, text_columns: tuple[str, ...]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("Step", overflow="fold", max_width=40)
    for name in columns:
        table.add_column(name, justify="left" if name in text_columns else "right", overflow="fold")
    return table


def _pair(a: str, b: str) -> Text:
    return Text.assemble((a, "yellow"), (" / ", "dim"), (b, "cyan"))


def _behaviour(findings: ComparisonFindings) -> Table:
    counts = ("Exchanges", "Messages", "Bytes A", "Bytes B") if findings.cold_start else ()
    table = _table("Behaviour", *counts, text_columns=("Behaviour",))
    for row in findings.costs:
        verdict = Text()
        if isinstance(row, StepFindings):
            verdict = Text(row.verdict, "bold red" if findings.gate.failing(row) else "green")
        cells = (
            _pair(str(row.a.exchanges), str(row.b.exchanges)),
            _pair(str(row.a.messages), str(row.b.messages)),
            Text(f"{row.a.bytes:,}", "yellow"),
            Text(f"{row.b.bytes:,}", "cyan"),
        )
        table.add_row(Text(printable(row.name)), verdict, *cells[: len(counts)])
    return table


def _latency(findings: ComparisonFindings) -> Table:
    gap = "B minus A, ms (95%)"
    table = _table("A p50", "A p95", "B p50", "B p95", gap, text_columns=(gap,))
    for row in findings.costs if findings.cold_start else ():
        times = [
            Text(f"{ms:.2f}", colour)
            for side, colour in ((row.a, "yellow"), (row.b, "cyan"))
            if side.latency
            for ms in (side.latency.p50_ms, side.latency.p95_ms)
        ]
        verdict = Text(row.latency_verdict, "" if row.shift and row.shift.measurable else "dim")
        table.add_row(Text(printable(row.name)), *times, verdict)
    return table


def _marked(excerpt: Excerpt, brackets: str, style: str) -> Text:
    """Changes get brackets as well as colour, which a log file loses."""
    return Text.assemble(
        *((brackets.format(text), style) if marked and text else text for text, marked in excerpt)
    )


def _show_differences(step: StepFindings, console: Console) -> None:
    console.print()
    console.print(Text.assemble((printable(step.name), "bold"), f"  {step.failure_rates}".rstrip()))
    groups = grouped(step.differences)
    for difference, other_tools in groups[:_SHOWN_A_STEP]:
        path = Text(printable(difference.path), "red" if difference.breaking else "green")
        console.print(Text.assemble("  ", path, f"  {KINDS[difference.kind]}; {effect_of(difference)}"))
        if other_tools:
            console.print(Text(f"    also in {some_of(other_tools, _TOOLS_NAMED)}", "dim"))
        for echo in difference.also_at:
            console.print(Text(f"    also at {printable(echo)}", "dim"))
        values = Table.grid(padding=(0, 1))
        values.add_column()
        values.add_column(overflow="fold")
        a, b = excerpts(difference, _VALUE_CHARACTERS)
        values.add_row(Text("A", "yellow"), _marked(a, "[-{}-]", "bold yellow"))
        values.add_row(Text("B", "cyan"), _marked(b, "[+{}+]", "bold cyan"))
        console.print(Padding(values, (0, 0, 0, 4), expand=False))
    if rest := sum(1 + len(it.other_tools) for it in groups[_SHOWN_A_STEP:]):
        console.print(f"  and {rest} more, in --json and --html", style="dim")
