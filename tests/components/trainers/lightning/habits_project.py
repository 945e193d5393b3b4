"""A Lightning project whose habits are chosen by name. Tests copy it into a project."""

import random

import numpy as np
import pytorch_lightning as L
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils import data

CALLS = []


class Rows(data.Dataset):
    def __init__(self, count, noise=None, owner=None):
        self.x = torch.randn(count, 4)  # From the global generator, as in many small projects.
        self.noise, self.owner, self.own = noise, owner, np.random.default_rng(1)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        x, y = self.x[index], int(self.x[index, 0] > 0)
        if self.noise == "global_noise":
            x = x + torch.randn(4) / 9 + random.random() / 9 + np.random.rand() / 9
        if self.noise == "own_noise":
            x = x + self.own.random() / 9
        if self.noise == "reads_module":
            x = x * (1 + self.owner.trainer.lightning_module.level / 9)
        return x, y


class Stream(data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        waiting = list(range(len(self.rows)))
        while waiting:
            yield self.rows[waiting.pop(random.randrange(len(waiting)))]


class SizedStream(Stream):
    def __len__(self):
        return len(self.rows)


class Shuffler(data.Sampler):
    def __init__(self, count):
        self.random, self.order = random.Random(3), list(range(count))

    def __len__(self):
        return len(self.order)

    def __iter__(self):
        self.random.shuffle(self.order)
        return iter(self.order)


class Loader(data.DataLoader):
    def __iter__(self):
        for x, y in super().__iter__():
            yield x * 2, y


class Loaders:
    """The data's side, for a DataModule or for the module itself."""

    def prepare_data(self):
        CALLS.append((self.who, "prepare_data"))

    def make_rows(self, stage):
        noise = next((h for h in self.habits if h.endswith(("noise", "reads_module"))), None)
        if stage == "fit":
            self.training_rows, self.validation_rows = data.random_split(
                Rows(28, noise, self), [20, 8]
            )
        if stage == "test":
            self.test_rows = Rows(8)

    def train_dataloader(self):
        CALLS.append((self.who, "train_dataloader"))
        rows, habits = self.training_rows, self.habits
        options = {"num_workers": int("workers" in habits), "batch_size": 4}
        if "stream" in habits or "sized_stream" in habits:
            return data.DataLoader((Stream if "stream" in habits else SizedStream)(rows), **options)
        if "own_sampler" in habits:
            options["sampler"] = Shuffler(len(rows))
        elif "own_generator" in habits:
            options |= {"shuffle": True, "generator": torch.Generator().manual_seed(5)}
        else:
            options["shuffle"] = True
        loader = (Loader if "subclass" in habits else data.DataLoader)(rows, **options)
        if "two_sources" in habits:
            return {"long": loader, "short": data.DataLoader(Rows(8), 4, shuffle=True)}
        return loader

    def val_dataloader(self):
        CALLS.append((self.who, "val_dataloader"))
        first = data.DataLoader(self.validation_rows, 4)
        return [first, data.DataLoader(Rows(4), 4)] if "two_validations" in self.habits else first

    def test_dataloader(self):
        CALLS.append((self.who, "test_dataloader"))
        return data.DataLoader(self.test_rows, 4)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        if "batch_hook" in self.habits and not isinstance(batch, dict):
            return batch[0] + torch.randn(4) / 9 * self.trainer.training, batch[1]
        return batch


class Data(Loaders, L.LightningDataModule):
    who = "data"

    def __init__(self, habits):
        super().__init__()
        self.habits = habits

    def setup(self, stage):
        CALLS.append((self.who, "setup", stage))
        self.make_rows(stage)

    def teardown(self, stage):
        CALLS.append((self.who, "teardown", stage))


def decorated(step):
    def wrapper(self, *args, **kwargs):
        return step(self, *args, **kwargs)

    return wrapper


class Net(L.LightningModule):
    who = "module"

    def __init__(self, habits):
        super().__init__()
        self.habits, self.level, self.shift = habits, 0, 0.0
        self.automatic_optimization = "manual" not in habits
        self.body = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Dropout(0.2))
        self.head = None if "late_layer" in habits else nn.Linear(6, 2)

    def setup(self, stage):
        CALLS.append((self.who, "setup", stage))
        if "late_layer" in self.habits:
            self.head = nn.Linear(6, 2)

    def forward(self, x):
        return self.head(self.body(x + self.shift))

    def loss(self, batch):
        parts = batch.values() if isinstance(batch, dict) else [batch]
        return sum(cross_entropy(self(x), y) for x, y in parts)

    def on_train_epoch_start(self):
        self.level = self.current_epoch + ("drawing_hooks" in self.habits and random.random())

    def training_step(self, batch, batch_idx):
        if self.automatic_optimization:
            return self.loss(batch) * (1 + self.level / 9)
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(self.loss(batch))
            optimizer.step()
        return None

    def on_train_epoch_end(self):
        if "saved_state" in self.habits:
            self.shift += 0.1
        if "drawing_hooks" in self.habits:
            torch.rand(1)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["shift"] = self.shift

    def on_load_checkpoint(self, checkpoint):
        self.shift = checkpoint["shift"]

    @decorated
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        if dataloader_idx == 0:  # The second epoch is the best.
            loss = self.loss(batch) + 9 * (self.current_epoch != 1)
            self.log("val_loss", loss, add_dataloader_idx=False)

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss(batch) + torch.rand(()))

    def configure_optimizers(self):
        if not self.automatic_optimization:
            return [torch.optim.Adam(part.parameters(), 0.05) for part in (self.body, self.head)]
        optimizer = torch.optim.Adam(self.parameters(), 0.05)
        if "counts_steps" not in self.habits:
            return optimizer
        steps = max(self.trainer.estimated_stepping_batches, 20)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class NetWithLoaders(Loaders, Net):
    def setup(self, stage):
        super().setup(stage)
        self.make_rows(stage)
