import torch
from lightning import LightningDataModule
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset, random_split


class DigitsDataModule(LightningDataModule):
    def __init__(self, sizes, batch_size=32, num_workers=0):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.parts = None

    def setup(self, stage):
        if self.parts is None:
            pixels, labels = load_digits(return_X_y=True)
            rows = TensorDataset(torch.tensor(pixels / 16).float(), torch.tensor(labels))
            self.parts = random_split(rows, self.hparams.sizes, torch.Generator().manual_seed(1))

    def loader(self, part, shuffle=False):
        size = self.hparams.batch_size // self.trainer.world_size
        return DataLoader(self.parts[part], size, shuffle, num_workers=self.hparams.num_workers)

    def train_dataloader(self):
        return self.loader(0, shuffle=True)

    def val_dataloader(self):
        return self.loader(1)

    def test_dataloader(self):
        return self.loader(2)
