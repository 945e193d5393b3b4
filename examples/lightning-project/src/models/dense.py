from torch import nn


class DenseNet(nn.Sequential):
    def __init__(self, width, dropout):
        hidden = nn.Linear(64, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(dropout)
        super().__init__(*hidden, nn.Linear(width, 10))
