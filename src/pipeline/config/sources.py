"""Serves the project's experiments/ folder as Hydra's `experiment` group."""

from pathlib import Path

from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult

from pipeline.compat.hydra import FileConfigSource, register_source


def _on_disk(config_path: str) -> str | None:
    group, slash, rest = config_path.partition("/")
    return f"experiments{slash}{rest}" if group == "experiment" else None


class ExperimentsSource(FileConfigSource):
    def __init__(self, provider: str, path: str) -> None:
        super().__init__(provider, path)
        self.files = FileConfigSource(provider, self.path)

    @staticmethod
    def scheme() -> str:
        return "experiments"

    def load_config(self, config_path: str) -> ConfigResult:
        recipe = self.files.load_config(_on_disk(config_path) or config_path)
        # A recipe sets top-level keys whether or not it has Hydra's package header.
        recipe.header["package"] = recipe.header.get("package") or "_global_"
        return recipe

    def is_group(self, config_path: str) -> bool:
        path = _on_disk(config_path)
        return path is not None and (path == "experiments" or self.files.is_group(path))

    def is_config(self, config_path: str) -> bool:
        path = _on_disk(config_path)
        return path is not None and self.files.is_config(path)

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        path = _on_disk(config_path)
        return self.files.list(path, results_filter) if path and self.files.is_group(path) else []


def experiments_source(project: Path) -> str:
    register_source(ExperimentsSource)
    return f"{ExperimentsSource.scheme()}://{project}"
