"""A tuned PyTorch loop, in a process for each core. Nothing is tracked or saved.

python plain.py ADULT DEVICE RATE,RATE,... SEED,SEED,...
"""

import itertools
import multiprocessing
import os
import sys

import adult
import torch
from torch.nn.functional import cross_entropy


def trial(rate, seed):
    torch.manual_seed(int(seed))
    (x, y), (held_x, held_y) = ([part.to(DEVICE) for part in split] for split in SPLITS)
    model = adult.network(x.shape[1]).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), float(rate), fused=True)
    scores = []
    for _ in range(adult.EPOCHS):
        for rows in torch.randperm(len(x), device=DEVICE).split(adult.BATCH_SIZE):
            optimizer.zero_grad()
            cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
        with torch.no_grad():
            logits = model(held_x)
        hits = (logits.argmax(1) == held_y).float()
        scores.append((cross_entropy(logits, held_y).item(), hits.mean().item()))
    return min(scores)


if __name__ == "__main__":
    path, DEVICE, rates, seeds = sys.argv[1:]
    torch.set_num_threads(1)
    SPLITS = adult.load(path)
    points = list(itertools.product(rates.split(","), seeds.split(",")))
    workers = min(len(points), len(os.sched_getaffinity(0)))
    with multiprocessing.get_context("fork").Pool(workers) as pool:
        print(min(pool.starmap(trial, points, chunksize=1)))
