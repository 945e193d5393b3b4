"""The contract of an eval spec."""

import math

from pipeline.run.parts import build
from pipeline.testing.short_runs import RunSuite
from pipeline.testing.suite import checks, require

ADD_STATE = "Declare each total with add_state, add to it in `update`, and divide in `compute`."


class EvalChecks(RunSuite):
    @checks(
        "scores a run",
        "Name a split that has rows, and return torchmetrics metrics that give a number each.",
        vital=True,
    )
    def scores(self) -> str:
        scores = self.whole.folder.read_result().metrics.get(self.subject.name, {})
        require(scores, "Its split has no rows in this data.")
        gaps = [name for name, value in scores.items() if value is None]
        require(not gaps, f"{', '.join(gaps)} is NaN or infinite.")
        return ", ".join(name for name in scores if name != "rows")

    @checks("starts afresh in each evaluation", ADD_STATE)
    def resets(self) -> None:
        first, other = build(self.config, self.data), self.whole.parts.model
        evaluator = first.evaluators[self.subject.name]
        before = evaluator.score(first.model)
        evaluator.score(other)
        _require_close(before, evaluator.score(first.model), "after it has scored other weights")

    @checks("does not depend on the batch size", ADD_STATE)
    def batch_size(self) -> None:
        def scores(size: int) -> dict[str, float]:
            data = self.config.data.model_copy(update={"batch_size": size})
            parts = build(self.config.model_copy(update={"data": data}), self.data)
            return parts.evaluators[self.subject.name].score(self.whole.parts.model)

        _require_close(scores(self.config.data.batch_size), scores(7), "in batches of 7")


def _require_close(expected: dict[str, float], found: dict[str, float], when: str) -> None:
    for name, value in expected.items():
        is_close = math.isclose(value, found[name], rel_tol=1e-4, abs_tol=1e-6)
        require(is_close, f"{name} is {value:.6g}, but {found[name]:.6g} {when}.")
