"""Cleans raw.csv, a made-up table of customers with repeated rows and uneven spelling."""

import csv
from pathlib import Path

import rules


def clean(out: Path, raw: Path, recent_from: int):
    with raw.open(newline="") as file:
        customers = {row["customer"]: row for row in csv.DictReader(file)}
    tables = {"earlier": [], "recent": []}
    for row in customers.values():
        name = "recent" if int(row["year"]) >= recent_from else "earlier"
        tables[name].append(rules.clean_row(row))
    for name, rows in tables.items():
        with (out / f"{name}.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
    return {f"{name} rows": len(rows) for name, rows in tables.items()}
