from lightning import LightningModule
from torch.nn.functional import cross_entropy
from torchmetrics import Accuracy, MaxMetric, MeanMetric


class Classifier(LightningModule):
    def __init__(self, net, optimizer, scheduler):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.net = net
        self.train_loss, self.val_loss = MeanMetric(), MeanMetric()
        self.val_acc = Accuracy("multiclass", num_classes=10)
        self.test_acc = Accuracy("multiclass", num_classes=10)
        self.val_acc_best = MaxMetric()

    def forward(self, pixels):
        return self.net(pixels)

    def on_train_start(self):
        self.val_acc_best.reset()  # The sanity check has fed it.

    def training_step(self, batch, batch_idx):
        loss = cross_entropy(self(batch[0]), batch[1])
        self.train_loss(loss)
        self.log("train/loss", self.train_loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.val_loss(cross_entropy(logits, batch[1]))
        self.val_acc(logits, batch[1])
        self.log_dict({"val/loss": self.val_loss, "val/acc": self.val_acc})

    def on_validation_epoch_end(self):
        self.val_acc_best(self.val_acc.compute())
        self.log("val/acc_best", self.val_acc_best.compute(), sync_dist=True)

    def test_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.test_acc(logits, batch[1])
        self.log_dict({"test/loss": cross_entropy(logits, batch[1]), "test/acc": self.test_acc})

    def configure_optimizers(self):
        optimizer = self.hparams.optimizer(params=self.trainer.model.parameters())
        scheduler = {"scheduler": self.hparams.scheduler(optimizer), "monitor": "val/loss"}
        return {"optimizer": optimizer, "lr_scheduler": scheduler}
