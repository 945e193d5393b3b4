"""What a run prints before and after training."""

from pipeline import tracking
from pipeline.console import say, short_path, show_table, warn
from pipeline.optim.from_model import has_own_optimizer
from pipeline.plugin.config import Config
from pipeline.record.folder import RunFolder
from pipeline.record.result import Result
from pipeline.run.parts import RunParts


def show_start(folder: RunFolder, parts: RunParts) -> None:
    config, data = parts.config, parts.data
    if parts.checkpoint:
        say(f"Resuming {folder} from step {parts.checkpoint['step']:,}")
        return
    sizes = [f"{s.rows:,} {name}" for name, s in data.splits.items() if s.rows is not None]
    task = f"{data.schema.outputs} classes" if data.schema.labels else data.schema.task
    parameters = sum(parameter.numel() for parameter in parts.model.parameters())
    ranks = config.trainer.rank_count()
    device = config.trainer.device_type() + (f" x {ranks}" if ranks > 1 else "")
    facts = [data.source or config.data.name, task, sizes and f"rows: {', '.join(sizes)}"]
    say(f"run    {folder}")
    say(config.hide(f"data   {'; '.join(str(fact) for fact in facts if fact)}"))
    for note in data.notes:
        say(config.hide(f"       {note}"))
    say(f"model  {config.model.name}, {parameters:,} parameters, on {device}")
    if has_own_optimizer(parts.model) and not config.optimizer.from_model:
        say(f"       optimizer={config.optimizer.name} replaces its own configure_optimizers")
    for warning in data.warnings:
        warn(config.hide(warning))


def show_end(folder: RunFolder, config: Config, briefly: bool = False) -> None:
    result = folder.read_result()
    reason = result.stopped["reason"].rstrip(".") if result.stopped else "done"
    steps = f"{result.steps:,} step{'s' * (result.steps != 1)}"
    say(f"\nTrained {steps} in {result.training_seconds:.1f} s: {reason}.")
    if briefly:  # The table would be a tenth of the time of a small trial in a stack.
        return
    if result.metrics:
        say(f"The weights of step {result.best_step or result.steps:,} are kept:\n")
        _show_scores(result)
    for warning in result.warnings:
        say(f"warning: {warning}")
    places = [("weights", short_path(folder.weights_file()))]
    for name, paths in result.exports.items():
        label = "" if name == config.export_name else f" ({name})"
        places += [(key + label, short_path(folder.path / path)) for key, path in paths.items()]
    places.append(("open", tracking.where(folder, config.tracking)))
    width = max(len(label) for label, _ in places)
    say("\n" + "\n".join(f"{label:<{width}}  {place}" for label, place in places))


def _show_scores(result: Result) -> None:
    """A row for each eval spec, with its baselines' rows under it."""
    names = list(dict.fromkeys(name for scores in result.metrics.values() for name in scores))
    rows = []
    for spec, scores in result.metrics.items():
        rows.append([spec, *map(scores.get, names)])
        for name, baseline in result.baselines.items():
            theirs = baseline.get(spec, {}) | {"rows": None}
            if any(theirs.get(metric) is not None for metric in names):
                rows.append([f"  {name}", *map(theirs.get, names)])
    show_table(["", *names], rows)
