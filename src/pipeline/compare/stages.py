"""The protocol: one sweep tunes every optimizer, and a second reruns the winners."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pipeline.compare.caveats import caveats
from pipeline.compare.plan import Entry, Workload
from pipeline.compare.record import Experiment, Run
from pipeline.compare.standings import judge_experiment, pick_winners, read_run
from pipeline.config.compose import Composer
from pipeline.console import say
from pipeline.sweep.start import run_points


class _Job(NamedTuple):
    entry: Entry
    point: list[str]
    repeat: int = 0
    """Added to the seed. Tuning has the seed itself, so the reruns' are fresh."""
    metric: str | None = None


@dataclass(frozen=True)
class Stages:
    composer: Composer
    path: Path
    launcher: list[str]

    def run(self, workloads: Sequence[Workload], seeds: int) -> list[Experiment]:
        experiments = self._tune(workloads)
        self._rerun(workloads, experiments, seeds)
        comparisons = sum(len(workload.entries) - 1 for workload in workloads)
        for workload, experiment in zip(workloads, experiments, strict=True):
            judge_experiment(self.path, experiment, seeds, comparisons)
            experiment.warnings = caveats(workload, experiment)
        return experiments

    def _tune(self, workloads: Sequence[Workload]) -> list[Experiment]:
        say("\nStage 1 of 2: tuning.")
        entries = [entry for workload in workloads for entry in workload.entries]
        # The optimizers take turns, so that a broken one shows early.
        turns = range(max(len(entry.points) for entry in entries))
        jobs = [_Job(e, e.points[turn]) for turn in turns for e in entries if turn < len(e.points)]
        runs = self._sweep("tuning", jobs)
        return [pick_winners(self.path, w, [runs[entry] for entry in w.entries]) for w in workloads]

    def _rerun(
        self, workloads: Sequence[Workload], experiments: Sequence[Experiment], seeds: int
    ) -> None:
        say("\nStage 2 of 2: the winners, on fresh seeds.")
        standings, winners = {}, []
        for workload, experiment in zip(workloads, experiments, strict=True):
            for entry in workload.entries:
                standing = standings[entry] = experiment.optimizers[entry.label]
                if standing.winner:
                    point = entry.points[standing.trials.index(standing.winner)]
                    standing.reproduce = self._command([*entry.base, *point])
                    winners.append(_Job(entry, point, metric=experiment.metric))
        # In turns again, so that a change in the machine's load meets them all.
        jobs = [job._replace(repeat=n) for n in range(1, seeds + 1) for job in winners]
        for entry, runs in self._sweep("seeds", jobs).items():
            standings[entry].seeds = runs

    def _sweep(self, name: str, jobs: Sequence[_Job]) -> dict[Entry, list[Run]]:
        seeds = [(job.entry.config.seed + job.repeat) % 2**32 for job in jobs]
        points = [
            [*(t for t in job.entry.base if not t.startswith("seed=")), *job.point, f"seed={seed}"]
            for job, seed in zip(jobs, seeds, strict=True)
        ]
        trials = run_points(self.composer, points, self.path / name, self.launcher)
        runs = defaultdict(list)
        for job, seed, trial in zip(jobs, seeds, trials, strict=True):
            folder = f"{name}/{trial.folder}"
            runs[job.entry].append(read_run(self.path, folder, job.point, seed, job.metric))
        return runs

    def _command(self, overrides: Sequence[str]) -> str:
        flags = ["--config-dir", self.composer.config_dir] if self.composer.config_dir else []
        return shlex.join(["pipeline", "train", *flags, *overrides])
