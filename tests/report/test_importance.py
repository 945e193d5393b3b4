"""A search's report names the keys on which a known function depends."""

import math
import random
import re

from pipeline.report.importance import importance_blocks
from pipeline.report.sweep import sweep_html
from pipeline.store.sweep import Rank, SweepSummary, write_summary


def search(count):
    draw, ranking = random.Random(0), []
    for _ in range(count):
        choice = draw.choice(["adamw", "sgd"])
        settings = {"optimizer": choice, "lr": 10 ** draw.uniform(-6, 0), "noise": draw.random()}
        settings |= {"momentum": draw.random()} if choice == "sgd" else {}
        score = abs(math.log10(settings["lr"]) + 4) + (choice == "sgd")
        ranking.append(Rank(settings=settings, mean=10**score, sd=None, trials=["0"]))
    return SweepSummary(kind="search", ranking=ranking)


def test_the_keys_that_decide_the_score_come_first():
    table, _ = importance_blocks(search(60))
    shares = {key: int(share.rstrip("%")) for key, share, *_ in table.rows}
    assert list(shares)[:2] == ["lr", "optimizer"]
    assert shares["lr"] > 60
    assert max(shares["noise"], shares["momentum"]) < 8


def test_too_few_points_say_so_and_a_grid_has_no_such_section():
    assert "takes 8 points" in importance_blocks(search(5))[0].text
    assert not importance_blocks(search(20).model_copy(update={"kind": "grid"}))


def test_the_page_shows_the_table(tmp_path):
    write_summary(tmp_path, search(10))
    assert re.search(r"(?s)Which keys mattered.*lr.*\d%.*fANOVA on 10 points", sweep_html(tmp_path))
