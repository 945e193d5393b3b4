"""Hydra, Lightning and MLflow, glued together as their tutorials show, with no progress bar."""

import adult
import hydra
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import MLFlowLogger
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset


class Classifier(pl.LightningModule):
    def __init__(self, features, lr):
        super().__init__()
        self.save_hyperparameters()
        self.network = adult.network(features)

    def training_step(self, batch, _):
        loss = cross_entropy(self.network(batch[0]), batch[1])
        self.log("train/loss", loss)
        return loss

    def validation_step(self, batch, _):
        logits = self.network(batch[0])
        self.log("validation/loss", cross_entropy(logits, batch[1]))
        self.log("validation/accuracy", (logits.argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.hparams.lr)


@hydra.main(config_path=".", config_name="stock", version_base="1.3")
def main(config):
    pl.seed_everything(config.seed)
    train, validation = adult.load(config.path)
    trainer = pl.Trainer(
        accelerator=config.accelerator,
        devices=1,
        max_epochs=adult.EPOCHS,
        logger=MLFlowLogger("Default", tracking_uri=config.store),
        callbacks=[ModelCheckpoint(monitor="validation/loss")],
        enable_progress_bar=False,
    )
    trainer.fit(
        Classifier(train[0].shape[1], config.lr),
        DataLoader(TensorDataset(*train), adult.BATCH_SIZE, shuffle=True),
        DataLoader(TensorDataset(*validation), adult.BATCH_SIZE),
    )
    return float(trainer.checkpoint_callback.best_model_score)


if __name__ == "__main__":
    main()
