"""Groups the trials that their trainer can fit together, and shares the groups out."""

import itertools
import math
from collections.abc import Sequence

from pipeline.plugin.registry import Registry
from pipeline.sweep.jobs import TrialJob

HINT_TRIALS = 200


def stack(jobs: Sequence[TrialJob], slots: int) -> list[list[TrialJob]]:
    """Lists of jobs for one process each, small enough to keep all the slots busy."""
    groups: dict[object, list[TrialJob]] = {}
    for job in jobs:
        groups.setdefault(_shared(job) or job.folder, []).append(job)
    stacks = []
    for group in groups.values():
        rounds = math.ceil(len(jobs) / (slots * group[0].config.trainer.stack_size))
        count = math.ceil(len(group) / math.ceil(len(jobs) / (slots * rounds)))
        ends = [len(group) * index // count for index in range(count + 1)]
        stacks += [group[start:end] for start, end in itertools.pairwise(ends)]
    return stacks


def _shared(job: TrialJob) -> tuple[str, ...] | None:
    """What the trials of one process must have in common."""
    if (key := job.config.trainer.stack_key(job.config)) is None:
        return None
    from pipeline.models.data import data_key

    return job.config.trainer.name, key, data_key(job.config)


def hints(registry: Registry, examples: Sequence[TrialJob], count: int) -> list[str]:
    """What other trainers have to say of `count` trials like these."""
    jobs = itertools.islice(itertools.cycle(examples), min(count, HINT_TRIALS))
    configs = [job.config for job in jobs]
    lines = (trainer.spec.hint(configs) for trainer in registry.components["trainer"].values())
    return list(filter(None, lines))
