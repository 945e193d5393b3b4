"""Varied Lightning code, as users write it. Tests copy it into a project as `theirs.py`."""

import itertools
import warnings
from pathlib import Path

import numpy as np
import pytorch_lightning as L
import torch
import torchmetrics
from torch import nn
from torch.nn.functional import cross_entropy, softplus
from torch.utils.data import DataLoader, TensorDataset

HOOKS = []
LOGGED = []


def loader(count, seed, mark=None, **options):
    x = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))
    rows = TensorDataset(x if mark is None else x * 0 + mark, x[:, :3].argmax(1))
    return DataLoader(rows, 8, **options)


class Rows(L.LightningDataModule):
    def train_dataloader(self):
        return loader(38, 0, shuffle=True)

    def val_dataloader(self):
        return loader(21, 1)

    def test_dataloader(self):
        return loader(13, 2)


class Untested(Rows):
    def test_dataloader(self):
        raise NotImplementedError


class OwnGenerator(Rows):
    def train_dataloader(self):
        return loader(40, 0, shuffle=True, generator=torch.Generator().manual_seed(5))


class Augmenting(Rows):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] + self.trainer.training * torch.randn_like(batch[0]) / 10, batch[1]


class SeveralLoaders(Rows):
    def val_dataloader(self):
        return [loader(21, 1), loader(10, 3)]

    def test_dataloader(self):
        return {"near": loader(13, 2), "far": loader(9, 4)}


class TwoSources(Rows):
    def train_dataloader(self):
        return {"long": loader(38, 0), "short": loader(16, 5)}


class Marked(L.LightningDataModule):
    """Each value is the number of its row's split."""

    def train_dataloader(self):
        return loader(32, 0, mark=0)

    def val_dataloader(self):
        return loader(8, 1, mark=1)

    def test_dataloader(self):
        return loader(8, 2, mark=2)


class Net(L.LightningModule):
    def __init__(self, width=8, dropout=0.2):
        super().__init__()
        layers = nn.Linear(6, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(dropout)
        self.backbone, self.head = nn.Sequential(*layers), nn.Linear(width, 3)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3, validate_args=False)

    def forward(self, x):
        return self.head(self.backbone(x))

    def loss(self, batch):
        return cross_entropy(self(batch[0]), batch[1], label_smoothing=0.1)

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("train_loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.accuracy(self(batch[0]), batch[1])
        self.log_dict({"val_loss": self.loss(batch), "val_acc": self.accuracy})

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss(batch))

    def optimizer(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], 0.2, 0.5)

    def configure_optimizers(self):
        return self.optimizer()


class Plateau(Net):
    def configure_optimizers(self):
        optimizer = self.optimizer()
        schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.2)
        return {"optimizer": optimizer, "lr_scheduler": schedule, "monitor": "val_loss"}


class TrainingMetric(Net):
    """Its schedule follows a torchmetrics object that adds up over the epoch."""

    def __init__(self):
        super().__init__()
        self.mean_loss = torchmetrics.MeanMetric()

    def training_step(self, batch, batch_idx):
        self.mean_loss(loss := super().training_step(batch, batch_idx))
        self.log("mean_loss", self.mean_loss, on_step=False, on_epoch=True)
        return loss

    def configure_optimizers(self):
        optimizer = self.optimizer()
        schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.1)
        return {"optimizer": optimizer, "lr_scheduler": schedule, "monitor": "mean_loss"}


class Collecting(Net):
    """Two members of its collection share one state, and their scores end up in a buffer."""

    def __init__(self):
        super().__init__()
        kinds = torchmetrics.Accuracy, torchmetrics.F1Score
        members = [kind("multiclass", num_classes=3) for kind in kinds]
        self.scores = torchmetrics.MetricCollection(members)
        self.calibration = torchmetrics.CalibrationError("multiclass", num_classes=3)
        self.register_buffer("total", torch.zeros(()))

    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.scores.update(logits, batch[1])
        self.calibration(logits, batch[1])  # Its state keeps tensors that require gradients.
        return super().training_step(batch, batch_idx)

    def on_train_epoch_end(self):
        self.total += sum(self.scores.compute().values()) + self.calibration.compute().detach()
        self.scores.reset()
        self.calibration.reset()


class SavingPictures(Net):
    """Saves a file beside its logs after each validation. It has no test_step."""

    test_step = L.LightningModule.test_step

    def on_fit_start(self):
        Path(self.logger.log_dir, "pictures").mkdir(parents=True)

    def on_validation_end(self):
        with Path(self.logger.log_dir, "pictures", "epochs.txt").open("a") as file:
            print(self.current_epoch, file=file)


class Sampling(Net):
    """Its predict_step averages over dropout, and its steps prepare nothing."""

    def predict_step(self, batch, batch_idx):
        self.backbone[3].train()
        draws = [self.head(self.backbone(batch[0])) for _ in range(3)]
        self.backbone[3].eval()
        return {"mean": torch.stack(draws).mean(0)}


def make_net():
    return Net()


class SizedByModule(Rows):
    """Its training loader can be made only once the module is there."""

    def train_dataloader(self):
        rows = super().train_dataloader().dataset
        return DataLoader(rows, self.trainer.lightning_module.head.in_features, shuffle=True)


class NumpySchedule(Net):
    def configure_optimizers(self):
        optimizer = self.optimizer()
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: np.cos(step / steps))
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Growing(Net):
    """Adds a parameter group in its third epoch, and counts in two ways."""

    def __init__(self):
        super().__init__()
        self.register_buffer("epochs", torch.zeros(()))
        self.count = np.int64(0)

    def on_train_epoch_start(self):
        self.epochs += 1
        self.count += 1
        self.scale = 1 + self.current_epoch / 10
        if self.current_epoch == 2:
            self.trainer.optimizers[0].add_param_group({"params": self.backbone.parameters()})

    def loss(self, batch):
        return super().loss(batch) * getattr(self, "scale", 1) ** self.training

    def training_step(self, batch, batch_idx):
        self.backbone.zero_grad()
        return super().training_step(batch, batch_idx) / float(self.count)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["count"] = self.count
        del checkpoint["optimizer_states"]

    def on_load_checkpoint(self, checkpoint):
        self.count = checkpoint["count"]

    def configure_optimizers(self):
        return torch.optim.Adam(self.head.parameters(), 0.05)


class ManyLoaders(Net):
    def validation_step(self, batch, batch_idx, dataloader_idx):
        self.log("val_loss", self.loss(batch))

    def test_step(self, batch, batch_idx, dataloader_idx):
        self.log("test_loss", self.loss(batch))


class Mixing(Net):
    def __init__(self):
        super().__init__(dropout=0)

    def training_step(self, batch, batch_idx):
        return self.loss(batch["long"]) + self.loss(batch["short"])


class PlainSgd(Net):
    fused = False

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, fused=self.fused)


class FusedSgd(PlainSgd):
    fused = True


class Zeroing(Net):
    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return [batch[0].to(device) * self.trainer.training, batch[1].to(device)]

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.log("val_largest", batch[0].abs().max(), reduce_fx="max")


class Gan(L.LightningModule):
    """Two optimizers, stepped by hand. `seen` counts each split's rows in training_step."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.critic = nn.Linear(2, 6), nn.Linear(6, 1)
        self.register_buffer("seen", torch.zeros(3))

    def forward(self, noise):
        return self.generator(noise)

    def training_step(self, batch, batch_idx):
        self.seen += torch.bincount(batch[0][:, 0].long(), minlength=3)
        fake = self(torch.randn(8, 2))
        for optimizer, compute in zip(
            self.optimizers(),
            [
                lambda: softplus(-self.critic(fake)).mean(),
                lambda: softplus(self.critic(fake.detach()) - self.critic(batch[0])).mean(),
            ],
            strict=True,
        ):
            optimizer.zero_grad()
            self.manual_backward(loss := compute())
            optimizer.step()
        self.log("critic_loss", loss)

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), 0.01) for part in (self.generator, self.critic)]


class Unfreeze(L.callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.backbone, train_bn=False)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.backbone, optimizer)


class Drawing(L.Callback):
    def on_train_end(self, trainer, module):
        module.logger.experiment.add_histogram("trained", torch.arange(3))

    def on_test_end(self, trainer, module):
        module.logger.experiment.add_histogram("tested", torch.arange(3))


def rows_in(batch):
    return len(batch[0])


class Memory(L.loggers.Logger):
    name, version = "memory", 0

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        LOGGED.append((step, dict(metrics)))


def record(cls, base, who):
    """Makes each of the class's hooks note when it is called, and what the trainer then says."""

    def noting(name, hook):
        def noted(self, *args, **kwargs):
            trainer = args[0] if who == "callback" else self.trainer
            about = trainer.state.fn, trainer.state.stage, trainer.current_epoch
            HOOKS.append((who, name, *about, trainer.global_step))
            return hook(self, *args, **kwargs)

        return noted

    for name in dir(base):
        is_hook = name.startswith("on_") or name.endswith("_step") or name in ("setup", "teardown")
        if is_hook and callable(getattr(base, name)) and "checkpoint" not in name:
            setattr(cls, name, noting(name, getattr(cls, name)))
    return cls


Watched = record(type("Watched", (Net,), {}), L.LightningModule, "module")
Watcher = record(type("Watcher", (L.Callback,), {}), L.Callback, "callback")


class Shifting(Net):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return -batch[0], batch[1]


class Softening(Net):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return -batch[0], nn.functional.one_hot(batch[1], 3).float(), batch[1]

    def validation_step(self, batch, batch_idx):
        super().validation_step((batch[0], batch[2]), batch_idx)


class Serving(Net):
    """Its forward is for raw inputs, and its steps get those of the hook."""

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return -batch[0], batch[1]

    def forward(self, x):
        return super().forward(-x)

    def loss(self, batch):
        return cross_entropy(super().forward(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.accuracy(super().forward(batch[0]), batch[1])
        self.log_dict({"val_loss": self.loss(batch), "val_acc": self.accuracy})


class Filtering(Net):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        kept = (batch[1] > 0) | self.training
        return -batch[0][kept], batch[1][kept]


class Pair:
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __getitem__(self, index):
        return (self.x, self.y)[index]


class Wrapping(Net):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return Pair(*batch)

    def log(self, name, value, **options):
        super().log(name, value, **options | {"batch_size": 8})


class Calibrating(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(6))
        self.seen, self.head.owners = [], {"model": self}

    def on_after_batch_transfer(self, batch, dataloader_idx):
        if not self.seen:
            self.mean.copy_(batch[0].mean(0))
            self.seen.append(len(batch[0]))
        return batch[0] - self.mean, batch[1]


class Counting(Net):
    seen = 0

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.seen += self.training
        return (batch[0] + 1 / self.seen, batch[1]) if self.training else batch


class Centring(Net):
    """Its shift is kept only by the checkpoint hooks."""

    shift = 0.0

    def on_fit_start(self):
        self.shift = 3.0

    def on_save_checkpoint(self, checkpoint):
        checkpoint["shift"] = self.shift

    def on_load_checkpoint(self, checkpoint):
        self.shift = checkpoint["shift"]

    def forward(self, x):
        return super().forward(x - self.shift)


class ExtraState(Net):
    def get_extra_state(self):
        return {"threshold": 0.5}


class Squashing(Net):
    def forward(self, x):
        return super().forward(x).softmax(1)


class ReturningAccuracy(Net):
    def validation_step(self, batch, batch_idx):
        accuracy = (self(batch[0]).argmax(1) == batch[1]).float().mean()
        self.log("val_acc", accuracy)
        return accuracy


class Releasing(Net):
    def __init__(self):
        super().__init__()
        self.backbone.requires_grad_(False)

    def on_train_epoch_start(self):
        self.backbone.requires_grad_(self.current_epoch > 0)


class Weighted(Rows):
    def train_dataloader(self):
        return loader(40, 0, sampler=torch.utils.data.WeightedRandomSampler(torch.ones(40), 40))


class Reweighting(Net):
    def on_train_epoch_end(self):
        self.trainer.train_dataloader.sampler.weights[self.current_epoch :: 2] *= 5


class ShuffledValidation(Rows):
    def val_dataloader(self):
        return loader(21, 1, shuffle=True)


class Persistent(Rows):
    def train_dataloader(self):
        return loader(16, 0, num_workers=1, persistent_workers=True)


class Curriculum(Rows):
    def train_dataloader(self):
        return loader(16 + 8 * self.trainer.current_epoch, 0, shuffle=True)


class NamingLoggers(Net):
    def on_train_end(self):
        LOGGED.append([type(logger).__name__ for logger in self.loggers])


class SilentGan(Gan):
    def validation_step(self, batch, batch_idx):
        pass


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, habit):
        self.habit, (self.x, self.y) = habit, loader(300, 0).dataset.tensors

    def __iter__(self):
        for row in torch.randperm(300) if self.habit == "shuffles" else range(300):
            x = self.x[row] + torch.randn(6) * self.habit.startswith("augments")
            is_named = self.habit.endswith("dicts")
            yield {"label": int(self.y[row]), "x": x.numpy()} if is_named else (x, self.y[row])


class Remembering(Net):
    """Its buffers are not in its state_dict. One changes in place, one grows and one comes late."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(()), persistent=False)
        self.register_buffer("bank", torch.zeros(0), persistent=False)
        self.register_buffer("turns", torch.ones(2, dtype=torch.complex64), persistent=False)
        self.register_buffer("places", torch.arange(2).expand(3, 2), persistent=False)

    def training_step(self, batch, batch_idx):
        x, y = batch
        if not hasattr(self, "first"):
            self.register_buffer("first", x[0].clone(), persistent=False)
        self.mean.lerp_(x.mean(), 0.5)
        self.bank = torch.cat([self.bank, x[0, :1]])
        outputs = self(x + self.mean + self.bank.mean() + self.first)
        return torch.nn.functional.cross_entropy(outputs, y)


class Slices:
    """Each epoch takes the next three batches of one endless iterator."""

    def __init__(self, loader):
        self.batches = itertools.cycle(loader)

    def __iter__(self):
        return itertools.islice(self.batches, 3)


class Carrying(Rows):
    def train_dataloader(self):
        return Slices(super().train_dataloader())


class NextRows(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = itertools.cycle(rows)

    def __len__(self):
        return 5

    def __getitem__(self, index):
        return next(self.rows)


class CarryingRows(Rows):
    def train_dataloader(self):
        return torch.utils.data.DataLoader(NextRows(super().train_dataloader().dataset), 5)


class Indexed(Net):
    def training_step(self, batch, batch_idx, optimizer_idx):
        return super().training_step(batch, batch_idx)


class Nagging(Net):
    def on_train_batch_start(self, batch, batch_idx):
        with warnings.catch_warnings():  # This makes Python forget what it has shown.
            warnings.simplefilter("always")
            warnings.warn("an old way of indexing", stacklevel=1)


class CountingReads(torch.utils.data.Dataset):
    """It keeps its position in a dict, which a checkpoint does not hold."""

    def __init__(self, rows):
        self.rows, self.reads = rows, {"count": 0}

    def __len__(self):
        return 20

    def __getitem__(self, index):
        self.reads["count"] += 1
        return self.rows[self.reads["count"] % len(self.rows)]


class Hiding(Rows):
    def train_dataloader(self):
        return torch.utils.data.DataLoader(CountingReads(super().train_dataloader().dataset), 5)


class SavingCount(Rows):
    def setup(self, stage):
        self.rows = CountingReads(super().train_dataloader().dataset)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(self.rows, 4)

    def state_dict(self):
        return dict(self.rows.reads)

    def load_state_dict(self, state):
        self.rows.reads.update(state)


def counting_rows():
    return CountingReads(loader(38, 0).dataset)
