"""A run or a sweep as Jupyter shows it: a table with its curves."""

from pathlib import Path

from pipeline.record.folder import RunFolder
from pipeline.report.page import as_fragment
from pipeline.report.run import run_page
from pipeline.report.sweep import sweep_page


def run_html(path: Path) -> str:
    return as_fragment(run_page(RunFolder(path)))


def sweep_html(path: Path) -> str:
    return as_fragment(sweep_page(path))
