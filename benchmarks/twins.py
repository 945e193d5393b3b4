"""How often `pipeline compare` calls real twins different: AdamW, with its rate in other units.

python benchmarks/twins.py [--blocks N] [--first N] [--keep DIR]

A block is one real comparison of five twins with the default budget, on seeds that no other block
has. An optimizer's runs do not depend on which others take part, so each of a block's ten pairs
is judged as `pipeline compare A B` would judge it. Pairs of one block share runs; blocks do not.
"""

import argparse
import itertools
import os
import random
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from pipeline.compare.record import NO_VERDICT, judge, read_comparison

PLUGIN = '''
from pipeline import hookimpl
from pipeline.components.optim.specs import AdamW

class Twin(AdamW):
    """AdamW, whose rate is `units` times the one that it is given."""

    ignores_budget = True
    units: float = 1.0
    weight_decay: float = 0.0

    def update(self, param, grad, state, lr, step):
        return super().update(param, grad, state, lr * self.units, step)

    def build(self, params):
        return super().build([group | {"lr": group["lr"] * self.units} for group in params])

@hookimpl
def pipeline_components():
    return {"twin": Twin}
'''
WORKLOAD = (
    "data=generated data.problem=friedman data.rows=4000 data.validation=0.2 data.test=0.4 "
    "data.batch_size=64 model.hidden=[16] trainer.max_steps=60 scheduler=linear "
    "eval.validation.every_n_steps=60 trainer=stacked"
)


def run_block(project: Path, block: int) -> Path:
    draw, folder = random.Random(block), project / "runs" / str(block)
    # One in the usual units, and one from each quarter of 1e-5 to 1e5.
    units = [1.0, *(10 ** (2.5 * (quarter + draw.random())) for quarter in range(-2, 2))]
    words = [word for n, u in enumerate(units) for word in (f"t{n}:twin", f"t{n}.units={u:.3g}")]
    words = ["compare", *words, *WORKLOAD.split(), f"seed={100 * block}", "-o", str(folder)]
    if folder.exists():
        words = ["resume", str(folder)]
    if not (folder / "report.html").exists():
        quiet = os.environ | {"MLFLOW_DISABLE_TELEMETRY": "true"}
        with (project / f"{block}.log").open("a") as log:
            command = [sys.executable, "-m", "pipeline", *words]
            subprocess.run(command, cwd=project, env=quiet, stdout=log, stderr=log, check=True)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=6)
    parser.add_argument("--first", type=int, default=0, help="the number of the first block")
    parser.add_argument("--keep", type=Path, help="work here, and go on from what it holds")
    arguments, verdicts, runs = parser.parse_args(), Counter[str](), []
    with tempfile.TemporaryDirectory() as temporary:
        project = (arguments.keep or Path(temporary)).absolute()
        (project / "plugins").mkdir(parents=True, exist_ok=True)
        (project / "plugins/twin.py").write_text(PLUGIN)
        for block in range(arguments.first, arguments.first + arguments.blocks):
            comparison = read_comparison(run_block(project, block))
            [experiment] = comparison.experiments
            twins = list(experiment.optimizers.values())
            runs += [len(twin.runs()) for twin in twins]
            for pair in itertools.combinations(twins, 2):
                if any(twin.problem for twin in pair):
                    verdicts[NO_VERDICT] += 1
                    continue
                first, own = ([run.test for run in twin.seeds] for twin in pair)
                rows, rate = experiment.test_rows, comparison.error_rate
                verdicts[judge(own, first, experiment.direction, rows, 1, rate).verdict] += 1
            cost = f"{sum(runs) / len(runs):.1f} runs an optimizer ({min(runs)} to {max(runs)})"
            print(f"{verdicts.total()} comparisons: {dict(verdicts)}; {cost}", flush=True)


if __name__ == "__main__":
    main()
