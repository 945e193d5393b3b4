import pytorch_lightning as pl
import torch
from own import Net
from torch.utils.data import DataLoader, TensorDataset


def loader(rows, seed, shuffle=False):
    x = torch.randn(rows, 64, generator=torch.Generator().manual_seed(seed))
    return DataLoader(TensorDataset(x, x[:, :10].argmax(1)), batch_size=8, shuffle=shuffle)


class Rows(pl.LightningDataModule):
    def train_dataloader(self):
        return loader(80, 0, shuffle=True)

    def val_dataloader(self):
        return loader(24, 1)

    def test_dataloader(self):
        return loader(24, 2)


class Tested(Net):
    def test_step(self, batch, index):
        self.log("test_loss", torch.nn.functional.cross_entropy(self(batch[0]), batch[1]))
