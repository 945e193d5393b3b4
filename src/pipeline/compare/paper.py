"""A comparison's report as files: the page, tables as CSV and LaTeX, and figures as PDF."""

import re
from pathlib import Path

from pipeline.compare import figures, protocol, tables
from pipeline.compare.page import comparison_page
from pipeline.compare.record import Comparison
from pipeline.console import format_value
from pipeline.record.files import write_text
from pipeline.report.page import REPORT_FILE, Table, write_page
from pipeline.spreadsheet import as_csv

TABLES, FIGURES = "tables", "figures"
Row = dict[str, object]
_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # At the start of a row, it would be read as an option.
    "±": r"$\pm$",
}


def write_report(path: Path, comparison: Comparison) -> None:
    from pipeline.charts.draw import save_chart

    write_page(comparison_page(path, comparison), path / REPORT_FILE)
    folder = path / TABLES
    folder.mkdir(exist_ok=True)
    write_text(folder / "scores.csv", as_csv(score_rows(comparison)))
    write_text(folder / "runs.csv", as_csv(run_rows(comparison)))
    write_text(folder / "verdicts.tex", _as_latex(tables.overall_table(comparison)))
    paragraphs = [*protocol.method(comparison), *protocol.warnings(comparison)]
    write_text(folder / "protocol.tex", "\n\n".join(map(_escaped, paragraphs)) + "\n")
    for number, experiment in enumerate(comparison.experiments, 1):
        stem = f"{number}-{_file_name(experiment.name)}"
        for name, table in (
            ("scores", tables.score_table(experiment)),
            ("tuning", tables.tuning_table(experiment)),
            ("speed", tables.pace_table(experiment)),
        ):
            write_text(folder / f"{stem}-{name}.tex", _as_latex(table))
        for name, chart in figures.charts_of(path, experiment).items():
            save_chart(chart, path / FIGURES / f"{stem}-{_file_name(name)}.pdf")


def score_rows(comparison: Comparison) -> list[Row]:
    """One for each optimizer on each experiment, with unrounded numbers."""
    rows = []
    for experiment in comparison.experiments:
        for label, standing in experiment.optimizers.items():
            score, judged, pace = standing.test, standing.against_first, standing.pace
            gap = judged and judged.difference
            row: Row = {
                "experiment": experiment.name,
                "optimizer": label,
                "metric": experiment.metric,
                "mean": score and score.mean,
                "low": score and score.low,
                "high": score and score.high,
                "difference": gap and gap.mean,
                "difference_low": gap and gap.low,
                "difference_high": gap and gap.high,
                "p_value": judged and judged.p_value,
                "verdict": judged and judged.verdict,
                "tuned": tables.tuned(standing.winner),
                "seeds": len(standing.seeds),
                "trials": len(standing.trials),
                "extra_trials": len(standing.extra_trials),
                "steps_to_target": pace and pace.steps_to_target,
                "seconds_per_step": pace and pace.seconds_per_step,
            }
            rows.append(row)
    return rows


def run_rows(comparison: Comparison) -> list[Row]:
    return [
        {"experiment": experiment.name, "optimizer": label, "role": role}
        | run.model_dump(exclude={"settings"})
        | run.settings
        for experiment in comparison.experiments
        for label, standing in experiment.optimizers.items()
        for role, run in standing.runs()
    ]


def _as_latex(table: Table) -> str:
    header, *rows = (
        " & ".join(_escaped(format_value(cell)) for cell in row) + r" \\"
        for row in (table.header, *table.rows)
    )
    lines = [r"% Needs \usepackage{booktabs}.", rf"\begin{{tabular}}{{{'l' * len(table.header)}}}"]
    lines += [r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"]
    return "\n".join(lines) + "\n"


def _escaped(text: str) -> str:
    return " ".join(text.split()).translate(str.maketrans(_LATEX))


def _file_name(text: str) -> str:
    return re.sub(r"\W+", "-", text).strip("-")[:80]
