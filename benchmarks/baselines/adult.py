"""The data and the network of both baselines, as a user would write them."""

import numpy as np
import pandas as pd
import torch
from torch import nn

BATCH_SIZE = 128
EPOCHS = 5


def load(path):
    """The training and the validation rows. The last tenth is left for testing."""
    table = pd.read_csv(path, skipinitialspace=True).filter(regex="^(?!Unnamed)")
    y = torch.tensor(pd.factorize(table.pop("income"), sort=True)[0])
    order = np.random.default_rng(0).permutation(len(table))
    train, validation, _ = np.split(order, [len(order) * 8 // 10, len(order) * 9 // 10])
    numbers = table.select_dtypes("number")
    table[numbers.columns] = (numbers - numbers.iloc[train].mean()) / numbers.iloc[train].std()
    x = torch.tensor(pd.get_dummies(table).to_numpy("float32")).contiguous()
    return (x[train], y[train]), (x[validation], y[validation])


def network(features):
    return nn.Sequential(
        nn.Linear(features, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2)
    )
