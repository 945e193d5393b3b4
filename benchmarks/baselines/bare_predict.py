"""Reads a table with Arrow, encodes it with NumPy and runs the weights in run/.

It checks nothing and writes nothing.
"""

import json
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
import torch
from safetensors.torch import load_file
from torch.nn.functional import linear

schema = json.loads(Path("run/schema.json").read_text())
weights = load_file("run/model.safetensors")
read = pyarrow.csv.read_csv if sys.argv[1].endswith(".csv") else pyarrow.parquet.read_table
table, chances = read(sys.argv[1]), []
for first in range(0, len(table), 16384):
    rows = table[first : first + 16384]
    inputs, place = np.zeros((len(rows), *schema["input_shape"]), np.float32), 0
    for column in schema["preprocessing"]["columns"]:
        cells = rows[column["name"]]
        if column["kind"] == "number":
            inputs[:, place] = (cells.to_numpy() - column["mean"]) / column["scale"]
            place += 1
        else:
            codes = pc.index_in(cells, pa.array(column["values"])).to_numpy()
            inputs[np.arange(len(rows)), place + codes] = 1
            place += len(column["values"])
    for x in torch.from_numpy(inputs).split(2048):
        for layer in ("hidden0", "hidden1", "head"):
            x = linear(x, weights[f"{layer}.weight"], weights[f"{layer}.bias"])
            x = x.softmax(1) if layer == "head" else x.relu()
        chances.append(x)
print(torch.cat(chances)[:100, 0].tolist())
