"""The user's DataModule or loaders, made anew for each run and then left to Lightning.

The instance that `load_data` read, to describe the data, never reaches a user's module: reading
it has moved its samplers on, and it was set up under another seed.
"""

from typing import Any

from pipeline.components.data.custom.load import LOADER_METHODS, as_list, build_source, splits_of
from pipeline.components.data.custom.loaders import LoaderSplit
from pipeline.components.data.custom.specs import CustomOptions
from pipeline.components.data.randomness import RandomState
from pipeline.components.models.build import gives_its_own_data
from pipeline.core.compat.lightning import is_instance, is_subclass, overrides, package_of
from pipeline.core.plugin.config import Config
from pipeline.core.plugin.custom import locate
from pipeline.core.plugin.data import Data


def lightning_reads_loaders(config: Config, data: Data, model: Any) -> bool:
    """Whether Lightning gets the user's loaders themselves, and not a feed of ours."""
    if not is_instance(model, "LightningModule") or not isinstance(config.data, CustomOptions):
        return False
    validation = config.eval.get("validation")
    rows = validation and (validation.split, validation.path, validation.sample_1_of_n)
    if rows not in (None, ("validation", None, 1)):
        return False  # Only a feed can give Lightning's validation loop other rows.
    return all(isinstance(split, LoaderSplit) for split in data.splits.values())


class UserData:
    """The DataModule or loaders of one run.

    With `is_legacy`, the data is set up as format 2 did it: once, under `data.split_seed`.
    """

    def __init__(self, config: Config, module: Any, is_legacy: bool) -> None:
        self.datamodule: Any = None
        self.owner: Any = None
        """The DataModule or module whose loader methods Lightning calls."""
        self.loaders: dict[str, Any] = {}
        """The loaders that have been made already, by split."""
        self.legacy_split: LoaderSplit | None = None
        spec = config.data
        if not isinstance(spec, CustomOptions):
            return
        if gives_its_own_data(config) and not is_legacy:
            self.owner = module
            return
        target = locate(spec.import_path, "data._target_")
        if is_subclass(target, "LightningDataModule") and not is_legacy:
            self.owner = self.datamodule = build_source(spec)
            return
        with RandomState(spec.split_seed):
            source = build_source(spec)
            if is_instance(source, "LightningDataModule"):
                self.datamodule = source
            if self.datamodule is not None and not is_legacy:
                self.owner = source
                return
            splits = splits_of(source, spec)
        for name, split in splits.items():
            if isinstance(split, LoaderSplit):
                loaders = [part.loader for part in (split, *split.further)]
                self.loaders[name] = loaders if split.further else split.loader
                if name == "train" and is_legacy:
                    self.legacy_split = split

    def set_up_for_fit(self, trainer: Any) -> None:
        """Does for a stored run what `fit` did, since validation rows are often made there."""
        trainer.datamodule = self.datamodule
        if self.owner is not None:
            self.owner.trainer = trainer
            self.owner.prepare_data()
            if self.owner is self.datamodule:
                self.datamodule.setup("fit")

    def loader(self, split: str) -> Any:
        """Returns a split's loader or loaders, for a pass outside Lightning's own stages."""
        if self.loaders.get(split) is None:
            if split == "test" and overrides(self.owner, "setup"):
                self.owner.setup("test")
            self.loaders[split] = getattr(self.owner, LOADER_METHODS[split])()
        return self.loaders[split]

    def splits(self, split: str, module: Any) -> list[LoaderSplit]:
        """Returns a split's loaders in a form that can be read by a plan."""
        loaders = as_list(package_of(module), self.loader(split), split)
        return [LoaderSplit(loader) for loader in loaders]
