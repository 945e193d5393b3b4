"""Fine-tunes real pretrained models with their default settings. It downloads them.

    python benchmarks/pretrained.py head  BANKING77-TRAIN.csv BANKING77-TEST.csv
    python benchmarks/pretrained.py all   BANKING77-TRAIN.csv BANKING77-TEST.csv
    python benchmarks/pretrained.py steps BANKING77-TRAIN.csv [--steps 25]
    python benchmarks/pretrained.py lora  [--steps 20]
    python benchmarks/pretrained.py images [--rows 200]     # needs dataset-fashion-mnist

`steps` times the same batches of `all` under us and in a plain PyTorch loop.
"""

import argparse
import gzip
import itertools
import os
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import numpy as np
from measure import PIPELINE, seconds

import pipeline

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
FASHION = Path("/usr/share/datasets/fashion-mnist")
WARM_UP_STEPS = 3


def banking(train: Path, tune: str) -> list[str]:
    data = ["data=table", f"data.path={train}", "data.target=category"]
    return [*data, "model=huggingface", f"model.pretrained={MINILM}", f"model.tune={tune}"]


def command(*overrides: object) -> tuple[pipeline.Run, float]:
    taken = seconds(*PIPELINE, "train", *overrides, folder=Path.cwd())
    return pipeline.load("latest"), taken


def accuracy(arguments: argparse.Namespace) -> None:
    train, test = arguments.files
    run, taken = command(*banking(train, arguments.work), f"data.test={test}")
    print(f"test accuracy {run.metrics['test']['accuracy']:.4f}; the whole command {taken:.0f} s")


def steps(arguments: argparse.Namespace) -> None:
    import torch
    import transformers

    from pipeline.components.models.build import load_data
    from pipeline.core.config.compose import Composer

    count = WARM_UP_STEPS + (arguments.steps or 25)
    settings = [*banking(arguments.files[0], "all"), f"trainer.max_steps={count}", "exporter=[]"]
    settings += ["data.validation=0", "data.test=0", "objective=train/loss", "baseline=none"]
    split = load_data(Composer().config(settings)).splits["train"]
    batches = itertools.islice(split.batches(pipeline.Plan(32, training=True, shuffle=True)), count)

    ends: list[float] = []
    from torch.optim.optimizer import register_optimizer_step_post_hook

    with register_optimizer_step_post_hook(lambda *_: ends.append(time.perf_counter())):
        pipeline.train(settings)
        ours = ends[-1] - ends[WARM_UP_STEPS - count - 1]
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            MINILM, num_labels=77
        ).train()
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
        for batch in batches:
            optimizer.zero_grad()
            model(**batch.inputs, labels=batch.targets).loss.backward()
            optimizer.step()
        plain = ends[-1] - ends[WARM_UP_STEPS - count - 1]
    print(
        f"{count - WARM_UP_STEPS} steps on {torch.get_num_threads()} threads: ours {ours:.1f} s, "
        f"plain {plain:.1f} s, ratio {ours / plain:.2f}"
    )


def lora(arguments: argparse.Namespace) -> None:
    model = ["model=huggingface", "model.pretrained=distilbert/distilgpt2", "model.tune=lora"]
    settings = [*model, "data=text", "data.validation=0.03", "data.test=0", "exporter=[]"]
    for name, length in [
        ("before", ["trainer.max_steps=1", "optimizer.lr=0"]),
        ("after", [f"trainer.max_steps={arguments.steps or 20}"]),
    ]:
        run, _ = command(*settings, *length)
        size = max(file.stat().st_size for file in (run.path / "checkpoints").iterdir())
        perplexity = run.metrics["validation"]["perplexity"]
        print(f"{name}: validation perplexity {perplexity:.1f}; checkpoint {size / 1e6:.1f} MB")


def images(arguments: argparse.Namespace) -> None:
    from PIL import Image

    for split, stem in (("train", "train"), ("test", "t10k")):
        pixels, labels = (
            np.frombuffer(gzip.decompress((FASHION / f"{stem}-{name}-ubyte.gz").read_bytes()), "u1")
            for name in ("images-idx3", "labels-idx1")
        )
        for index, image in enumerate(pixels[16:].reshape(-1, 28, 28)[: arguments.rows]):
            (folder := Path(split, str(labels[8 + index]))).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(folder / f"{index}.png")
    data = ["data=images", "data.path=train", "data.test=test", "exporter=[]"]
    head = ["model=huggingface", "model.pretrained=facebook/dinov2-small", "model.tune=head"]
    for name, model in (("cnn", ["model=cnn"]), ("dinov2-small, head", head)):
        run, _ = command(*data, *model)
        print(f"{name}: test accuracy {run.metrics['test']['accuracy']:.3f}")


WORKS = {"head": accuracy, "all": accuracy, "steps": steps, "lora": lora, "images": images}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=WORKS)
    parser.add_argument("files", nargs="*", type=lambda text: Path(text).absolute())
    parser.add_argument("--steps", type=int)
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--folder", help="keep the runs here")
    parsed = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, chdir(parsed.folder or scratch):
        WORKS[parsed.work](parsed)
