"""Builds the trials' parts before any trains, to find the mistakes that no schema shows."""

import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from pipeline.core.console import say, warn
from pipeline.core.errors import UserError
from pipeline.core.machine import hide_gpus, import_modules
from pipeline.core.plugin.data import Data
from pipeline.core.processes import fork_is_safe
from pipeline.store.sweep import REPEATS
from pipeline.sweep.folder import TrialJob
from pipeline.sweep.preload import DataCache, call_in_child, import_training, one_thread
from pipeline.sweep.ranking import varied_settings

WARNING, NOTE = "warning: ", "note: "


def find_mistake(
    jobs: Sequence[TrialJob], cache: DataCache, exports: bool
) -> tuple[TrialJob, str] | None:
    """Returns the first job whose config cannot be built, with the message.

    An exception in the user's own code does not count, since its trial will record it.
    """
    import_training(jobs[0].config)
    from pipeline.components.models.build import data_key

    by_data: dict[str, list[TrialJob]] = {}
    for job in distinct_jobs(jobs):
        by_data.setdefault(data_key(job.config), []).append(job)
        if job.config.trainer.stack_key(job.config):  # What a stack imports depends on its trials.
            job.config.trainer.preload(job.config)
    remarks: dict[str, None] = {}
    for group in by_data.values():
        try:
            data = cache.get(group[0].config)
        except UserError as error:
            return group[0], str(error)
        remarks |= dict.fromkeys(WARNING + text for text in (data.warnings if data else ()))
        mistake = _build_in_child(group, data, exports, remarks) if data else None
        if mistake:
            return mistake
        exports = False  # Trying them takes seconds, so one trial stands for all.
    for line in remarks:
        if line.startswith(NOTE):
            say(line)
        else:
            warn(line.removeprefix(WARNING))
    return None


def distinct_jobs(jobs: Sequence[TrialJob]) -> list[TrialJob]:
    """Returns a job for each combination of choices and sizes, and for each float's two ends."""
    by_choices: dict[str, TrialJob] = {}
    by_rate: dict[str, dict[float, TrialJob]] = {}
    for job in jobs:
        settings = {k: v for k, v in varied_settings(job.overrides).items() if k not in REPEATS}
        rates = {key: value for key, value in settings.items() if isinstance(value, float)}
        by_choices.setdefault(repr([i for i in settings.items() if i[0] not in rates]), job)
        for key, value in rates.items():
            by_rate.setdefault(key, {}).setdefault(value, job)
    ends = [values[end(values)] for values in by_rate.values() for end in (min, max)]
    return list(dict.fromkeys([*by_choices.values(), *ends]))


def _build_in_child(
    jobs: list[TrialJob], data: Data, exports: bool, remarks: dict[str, None]
) -> tuple[TrialJob, str] | None:
    """Builds the jobs in another process, so that side effects of users' code reach no trial."""
    inherited = data if fork_is_safe() else None
    with TemporaryDirectory() as scratch:
        log = Path(scratch, "log")
        # If the user's code ends that process, its trial will record it.
        answer = call_in_child(lambda: _build(jobs, inherited, exports), log)
        mistake, libraries = answer or (None, [])
        for line in log.read_text(encoding="utf-8", errors="replace").splitlines():
            if line.startswith((WARNING, NOTE)):
                remarks[line] = None
    if mistake:
        return jobs[mistake[0]], mistake[1]
    for name in libraries:
        with contextlib.suppress(ImportError):  # Some entries of sys.modules are made by hand.
            import_modules([name])
    return None


def _build(
    jobs: list[TrialJob], data: Data | None, exports: bool
) -> tuple[tuple[int, str] | None, list[str]]:
    """Returns the first mistake, or else the libraries that each trial would have to import."""
    import torch

    from pipeline.components.export.write import try_exports
    from pipeline.components.models.build import load_data
    from pipeline.run.parts import build

    if all(job.config.trainer.rules_out_gpus() for job in jobs):
        hide_gpus()
    data = data or load_data(jobs[0].config)
    known = set(sys.modules)
    for index, job in enumerate(jobs):
        try:
            with one_thread():
                parts = build(job.config, data)
                if exports and index == 0:
                    before = set(sys.modules)
                    try_exports(parts.config, parts.data, parts.model)
                    known |= set(sys.modules) - before
        except UserError as error:
            return (index, str(error)), []
        except Exception:  # The user's code may raise anything, and its trial will record it.
            continue
    # An import may have started CUDA, and then the sweep could not fork after repeating it.
    new = [] if torch.cuda.is_initialized() else [n for n in list(sys.modules) if n not in known]
    return None, list(filter(_is_library, new))


def _is_library(name: str) -> bool:
    """Whether a module is safe to preload. A user's may keep state or draw random numbers."""
    file = Path(vars(sys.modules[name]).get("__file__") or "")
    return name.startswith("pipeline.") or bool({"site-packages", "dist-packages"} & {*file.parts})
