"""The project's own entry point, under Lightning alone: python -m src.train"""

import hydra
from hydra.utils import instantiate
from lightning import seed_everything


def train(config):
    seed_everything(config.seed)
    datamodule, model = instantiate(config.data), instantiate(config.model)
    callbacks = [instantiate(node) for node in config.callbacks.values()]
    loggers = [instantiate(node) for node in config.logger.values()]
    trainer = instantiate(config.trainer, callbacks=callbacks, logger=loggers)
    trainer.fit(model, datamodule)
    return model, trainer.test(model, datamodule, ckpt_path="best", weights_only=False)


if __name__ == "__main__":
    hydra.main("../configs", "train", version_base="1.3")(train)()
