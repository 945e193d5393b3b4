"""Variants such as adamw+cautious, which are judged against their own base."""

import json
import shlex

import pytest
from scipy import stats

from pipeline.compare.plan import plan
from pipeline.compare.request import sort_arguments
from pipeline.core.config.compose import Composer
from pipeline.core.errors import UserError


def planned(names, overrides=""):
    composer = Composer()
    arguments = sort_arguments(composer, names.split(), overrides.split())
    [workload] = plan(composer, arguments, {})
    return arguments.against(), {entry.label: entry for entry in workload.entries}


def test_a_variant_has_its_bases_settings_and_adds_modifiers(project):
    against, entries = planned(
        "adamw both:plain+lookahead+cautious plain:sgd plain+lookahead adam+cautious",
        "plain.momentum=0 plain.weight_decay=0.1 plain+lookahead.weight_decay=0.2 "
        "modifier.lookahead.alpha=0.3,0.6 both.modifier.lookahead.every_n_steps=2 +modifier=graft",
    )
    assert against == {
        "both": "plain+lookahead",
        "plain": "adamw",
        "plain+lookahead": "plain",
        "adam+cautious": "adamw",
    }
    plain, one, both = (entries[label].config for label in ("plain", "plain+lookahead", "both"))
    assert list(plain.modifier) == ["graft"]
    assert list(both.modifier) == ["graft", "lookahead", "cautious"]
    assert [c.optimizer.momentum for c in (plain, one, both)] == [0, 0, 0]
    assert [c.optimizer.weight_decay for c in (plain, one, both)] == [0.1, 0.2, 0.2]
    assert [c.modifier["lookahead"].every_n_steps for c in (one, both)] == [5, 2]
    tuned = [label for label, entry in entries.items() if len(entry.space.sweeps) == 2]
    assert tuned == ["both", "plain+lookahead"]


@pytest.mark.parametrize(
    ("names", "overrides", "message"),
    [
        ("sgd sgd+cautios", "", "cautious"),
        ("sgd sgd+cautious+cautious", "", "only once"),
        ("sgd sgd+", "", "NAME\\+MODIFIER"),
        ("sgd adam", "modifier=cautious,graft", "name each variant"),
        ("sgd adam", "modifier.lookahead.alpha=1", "not in use"),
    ],
)
def test_mistakes(project, names, overrides, message):
    with pytest.raises(UserError, match=message):
        planned(names, overrides)


def test_an_ablation(cli, project):
    names = ["adamw", "adamw+cautious", "sgd", "sgd+cautious"]
    short = ["trainer.max_steps=12", "baseline=none", "hydra.launcher.n_jobs=1", "--trials", 1]
    outcome = cli("compare", *names, "sgd+cautious.lr=0.02", *short, "--seeds", 2, "-o", "out")
    assert outcome.code == 0, outcome.err
    assert "corrected for 3 comparisons" in outcome.out
    assert any(
        s.startswith("sgd+cautious") and s.endswith(" sgd.") for s in outcome.out.split("\n")
    )
    record = json.loads((project / "out/comparison.json").read_text())
    assert record["against"] == {"adamw+cautious": "adamw", "sgd": "adamw", "sgd+cautious": "sgd"}

    results = record["experiments"][0]["optimizers"]
    for label, base in record["against"].items():
        scores = [[run["test"] for run in results[name]["seeds"]] for name in (label, base)]
        test, judged = stats.ttest_rel(*scores), results[label]["against_first"]
        low, high = test.confidence_interval(1 - 0.03 / 3)
        assert judged["difference"]["mean"] == pytest.approx((low + high) / 2)
        # The interval is wider still if the seeds agree to within one test row's share.
        assert judged["difference"]["high"] >= high - 1e-9
    # AdamW keeps two averages of 4 bytes for each weight, and a count for each tensor.
    [group] = results["adamw"]["groups"]
    assert results["adamw"]["pace"]["state_bytes"] == 8 * group["size"] + 4 * len(
        group["parameters"]
    )
    again = Composer().config(shlex.split(results["sgd+cautious"]["reproduce"])[2:])
    assert (list(again.modifier), again.optimizer.lr) == (["cautious"], 0.02)
    assert "sgd+cautious against sgd" in (project / "out/report.html").read_text()
    assert cli("resume", "out", "hydra.launcher.n_jobs=1").code == 0
