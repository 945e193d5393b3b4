"""Finds what only the data and the model can show, before hours go into the other optimizers."""

import multiprocessing.connection
import tempfile
from collections.abc import Sequence
from pathlib import Path

from pipeline.compare.plan import Workload, no_test_rows
from pipeline.errors import UserError
from pipeline.sweep.preload import import_training
from pipeline.sweep.worker import Worker


def rehearse(workloads: Sequence[Workload]) -> None:
    """Raises what a trial would refuse. Any other fault is left for the trials to record."""
    import_training(workloads[0].config)
    with tempfile.TemporaryDirectory() as folder:
        refusal = Path(folder, "refusal.txt")

        def work() -> None:
            try:
                for workload in workloads:
                    _build_each(workload)
            except UserError as error:
                refusal.write_text(str(error), encoding="utf-8")

        # In a fork, since a process that has run torch cannot safely fork trials afterwards.
        worker = Worker(work, Path(folder, "output.log"))
        try:
            multiprocessing.connection.wait([worker.sentinel])
        finally:
            worker.close()
        if refusal.exists():
            raise UserError(refusal.read_text(encoding="utf-8"))


def _build_each(workload: Workload) -> None:
    from pipeline.run.parts import build, load_data, threads

    with threads(workload.config):
        data = load_data(workload.config)
        for entry in workload.entries:
            if workload.test_spec not in build(entry.config, data).evaluators:
                raise no_test_rows(workload)
