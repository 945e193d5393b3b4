"""Code as a user had it before this product. Tests copy it into a project as `mine.py`."""

import random

import pytorch_lightning as pl
import torch
import torchmetrics
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset


def rows(count, seed):
    x = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))
    return x, x[:, :3].argmax(1)


class Noisy(Dataset):
    def __init__(self, count=100):
        self.x, self.y = rows(count, 0)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + 0.1 * torch.randn(6) * random.random(), int(self.y[index])


class Stream(IterableDataset):
    def __iter__(self):
        for x, y in zip(*rows(150, 0), strict=True):
            yield x + 0.1 * torch.randn(6), y


class Loaders(pl.LightningDataModule):
    def __init__(self, augmented=False, num_workers=0, streamed=False):
        super().__init__()
        self.augmented, self.workers, self.streamed = augmented, num_workers, streamed

    def setup(self, stage):
        self.training = Noisy() if self.augmented else TensorDataset(*rows(100, 0))

    def train_dataloader(self):
        if self.streamed:
            return DataLoader(Stream(), batch_size=16)
        return DataLoader(self.training, 16, shuffle=self.augmented, num_workers=self.workers)

    def val_dataloader(self):
        return DataLoader(TensorDataset(*rows(37, 1)), batch_size=16)

    def test_dataloader(self):
        return DataLoader(TensorDataset(*rows(21, 2)), batch_size=16)


class Classifier(pl.LightningModule):
    def __init__(self, width=8, dropout=0.0):
        super().__init__()
        self.save_hyperparameters()
        layers = nn.Linear(6, width), nn.ReLU(), nn.Dropout(dropout), nn.Linear(width, 3)
        self.layers = nn.Sequential(*layers)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)

    def forward(self, x):
        return self.layers(x)

    def training_step(self, batch, batch_idx):
        loss = functional.cross_entropy(self(batch[0]), batch[1], label_smoothing=0.1)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        outputs = self(batch[0])
        self.accuracy(outputs, batch[1])
        self.log("val_loss", functional.cross_entropy(outputs, batch[1], label_smoothing=0.1))
        self.log("val_acc", self.accuracy)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.3, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)]


class OnPlateau(Classifier):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=2.0)
        schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.2)
        return {"optimizer": optimizer, "lr_scheduler": schedule, "monitor": "val_loss"}


class Manual(Classifier):
    def __init__(self, dropout=0.0):
        super().__init__(dropout=dropout)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            loss = functional.cross_entropy(self(batch[0]), batch[1])
            self.manual_backward(loss)
            optimizer.step()
        self.log("train_loss", loss)

    def configure_optimizers(self):
        return [torch.optim.Adam(self.layers[layer].parameters(), 0.01) for layer in (0, 3)]


class Autoencoder(pl.LightningModule):
    """As in Lightning's first tutorial: no forward, no validation step and no targets."""

    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(6, 2), nn.Linear(2, 6)

    def training_step(self, batch, batch_idx):
        loss = functional.mse_loss(self.decoder(self.encoder(batch["x"])), batch["x"])
        self.log("train_loss", loss, on_step=False, on_epoch=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


def unlabelled():
    return [{"x": x} for x in rows(100, 0)[0]]


class CountsValidations(pl.Callback):
    def on_validation_end(self, trainer, module):
        assert "validation/loss" in trainer.callback_metrics
        if trainer.sanity_checking:
            return
        with open("validations.txt", "a") as file:  # noqa: PTH123
            print(float(trainer.callback_metrics["val_loss"]), file=file)


class OnlyTraining(pl.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(TensorDataset(*rows(100, 0)), 16 // self.trainer.world_size)


class Hooked(Loaders):
    classes = range(3)

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return batch[0].flip(1).to(device), batch[1].to(device)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        shift = self.trainer.current_epoch + 1 if self.trainer.training else 0
        return batch[0] + shift / 10, batch[1]


class Inquisitive(Classifier):
    """Makes a layer late, and reads its trainer wherever it can."""

    def setup(self, stage):
        self.layers[3] = nn.Linear(8, len(self.trainer.datamodule.classes))
        self.scale = nn.Parameter(torch.ones(()))
        nn.init.constant_(self.layers[3].weight, 0.1)
        nn.init.zeros_(self.layers[3].bias)

    def forward(self, x):
        return self.layers(x) * self.scale

    def on_validation_epoch_end(self):
        if self.trainer.validating and self.optimizers().param_groups:
            self.log("val_epoch", float(self.current_epoch))
