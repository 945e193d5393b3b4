"""`pipeline workflow`, and `pipeline.run_workflow` with what it returns."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.cli import command_parser

if TYPE_CHECKING:
    import pandas as pd

    from pipeline.store.workflow import StageOutcome, WorkflowRecord

EXAMPLES = """\
  pipeline workflow churn
  pipeline workflow churn --dry-run
  pipeline workflow churn --force clean tune.optimizer.lr=0.003
  pipeline workflow churn pretrain.seed=0,1,2 hydra/launcher=slurm"""
_ALL = "*"


def workflow_command(argv: list[str]) -> None:
    parser = command_parser("workflow", EXAMPLES)
    add = parser.add_argument
    add("name", metavar="NAME", help="a file in workflows/, without its .yaml, or a file's path")
    add(
        "overrides",
        metavar="STAGE.KEY=VALUE",
        nargs="*",
        help="changes a stage, and several values give a branch for each. hydra/launcher, "
        "hydra.launcher.* and tracking.* are for all stages",
    )
    add("--dry-run", action="store_true", help="only say which stages would run, and why")
    add(
        "--force",
        metavar="STAGE",
        nargs="?",
        const=_ALL,
        action="append",
        default=[],
        help="run this stage although it could be reused; with no name, every stage",
    )
    arguments = parser.parse_intermixed_args(argv)
    # In `--force tune.seed=1`, the word after the flag is an override.
    misread = [word for word in arguments.force if "=" in word or word.startswith("~")]
    names = [name for word in arguments.force for name in word.split(",")]
    forced = True if misread or _ALL in names else names
    _run(arguments.name, [*arguments.overrides, *misread], forced, arguments.dry_run)


def _run(
    name: str, overrides: list[str], forced: Sequence[str] | bool, is_dry: bool
) -> tuple[Path | None, WorkflowRecord]:
    from pipeline.workflow.driver import Driver

    driver = Driver(name, overrides, forced, is_dry)
    folder = driver.run()
    driver.raise_failure()
    return folder, driver.record


def run_workflow(
    name: str | Path,
    overrides: Iterable[str] | Mapping[str, Any] = (),
    *,
    force: Iterable[str] | str | bool = False,
    dry_run: bool = False,
) -> Workflow:
    """Does what `pipeline workflow NAME OVERRIDES` does, and raises if a stage fails.

    In a dict of overrides, a tuple or a range gives branches. `force` names the stages that run in
    any case, or is True for all.
    """
    from pipeline.api.commands import as_overrides
    from pipeline.sweep.detached import call_detached

    forced = (
        force if isinstance(force, bool) else [force] if isinstance(force, str) else list(force)
    )
    texts = as_overrides(overrides, sweeps=True)
    folder, record = call_detached(_run, str(name), texts, forced, dry_run)
    return Workflow(folder and folder.absolute(), record)


class Workflow:
    """The outcome of a workflow. In Jupyter it shows as its report."""

    def __init__(self, path: Path | None, record: WorkflowRecord) -> None:
        self.path = path
        """Its folder, or None after a dry run."""
        self._record = record

    @property
    def stages(self) -> dict[str, StageOutcome]:
        """Each stage's `status`, `reason` and `result`, by its name, with its branch if any."""
        return {stage.label: stage for stage in self._record.stages}

    def __getitem__(self, label: str) -> Path | str:
        """Returns what ${stage:NAME} stands for: a path, or a promoted model's address."""
        stage = self.stages[label]
        if stage.result is None:
            raise KeyError(f"{label} has no result")
        path = stage.result.path
        return path if stage.kind == "promote" else Path(self._record.project, path)

    @property
    def table(self) -> pd.DataFrame:
        """A row for each stage on each branch, with its status, time, scores and result."""
        import pandas as pd

        rows = []
        for stage in self._record.stages:
            facts = stage.model_dump(include={"kind", "status", "reason", "seconds"})
            made = stage.result.scores | {"path": stage.result.path} if stage.result else {}
            rows.append({"stage": stage.name} | stage.branch | facts | made)
        return pd.DataFrame(rows)

    def __repr__(self) -> str:
        statuses = ", ".join(f"{stage.label} {stage.status}" for stage in self._record.stages)
        return f"<Workflow {self._record.name}: {statuses}>"

    def _repr_html_(self) -> str:
        from pipeline.report.page import as_fragment
        from pipeline.report.workflow import workflow_page

        return as_fragment(workflow_page(self.path or Path("dry run"), self._record))
