"""The cross-validation keys. They stand apart from `partition`, so that specs need no NumPy."""

from pydantic import Field

from pipeline.core.errors import UserError
from pipeline.core.plugin.config import Config
from pipeline.core.plugin.data import DataSpec


class CrossValidated(DataSpec):
    folds: int | None = Field(None, ge=2, le=100)
    """Cross-validate: each fold in turn is the validation split, and the test split stays apart."""
    fold: int | None = Field(None, ge=0)
    """The fold to validate on, from 0. Null: under -m, every one."""

    def check(self, config: Config) -> None:
        if self.fold is not None and self.folds is None:
            raise UserError("data.fold needs data.folds, the number of folds.")
        if self.folds and (self.fold or 0) >= self.folds:
            raise UserError(f"data.fold: {self.folds} folds are numbered 0 to {self.folds - 1}.")
        if self.folds and isinstance(self.validation, str):
            raise UserError(
                "data.validation names a file, but with data.folds each fold is the validation "
                "split. Leave one of them out, or score the file with +eval.NAME.path=FILE."
            )
