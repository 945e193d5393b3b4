"""Writes further exports of a stored run, whose plugins need not all be installed."""

from collections.abc import Collection, Sequence

from pipeline.core.config.stored import from_stored
from pipeline.core.errors import RunError, UserError
from pipeline.core.plugin.config import Config
from pipeline.store import tracking
from pipeline.store.folder import RunFolder
from pipeline.store.tracking.tracked import TrackedFolder


def read_config(
    folder: RunFolder, overrides: Sequence[str] = (), changeable: Collection[str] = ()
) -> Config:
    """Returns the run's config. Only the components that `overrides` touch have to be valid."""
    stored, result = folder.read_stored(), folder.read_result()
    return from_stored(stored, folder.path, result, overrides, lenient=True, changeable=changeable)


def export_run(folder: RunFolder, overrides: Sequence[str] = ()) -> dict[str, dict[str, str]]:
    """Returns the paths that it wrote, by export name and exporter. The folder must be free.

    Raises RunError if an exporter failed, once the others have been recorded and mirrored.
    """
    config = read_config(folder, overrides, ("exporter", "export_name", "tracking"))
    for spec in config.exporter.values():
        spec.check(config)
    asks_to_register = any(".register_as=" in text for text in overrides)
    if asks_to_register and TrackedFolder(folder.path).fetched_version():
        raise UserError("This model is registered already. Give it a name with `pipeline promote`.")
    if not config.exporter:
        return {}
    from pipeline.components.export.write import write_exports
    from pipeline.run.saved.network import hide_unused_gpus, on_route, rebuild

    hide_unused_gpus(config)
    names: dict[str, str | None] = {config.export_name: None}
    names |= {
        f"{config.export_name}_{s}": s for s in config.eval if folder.weights_file(s).exists()
    }
    written, failures = {}, []
    with folder.owned():
        for name, eval_spec in names.items():
            model = on_route(folder, config, rebuild(folder, config, eval_spec))
            paths, errors = write_exports(folder, config, folder.read_schema(), model, name)
            failures += [f"exporter={key} failed for '{name}': {e}" for key, e in errors.items()]
            if paths:
                written[name] = paths
                exports = folder.read_result().exports
                folder.update(exports=exports | {name: exports.get(name, {}) | paths})
    if written:
        asked = {key: dict(spec).get("register_as") for key, spec in config.exporter.items()}
        registered = {key: name for key, name in asked.items() if name}
        tracking.update(folder, config.tracking, registered, hide=config.hide)
    if failures:
        raise RunError("\n".join(failures))
    return written
