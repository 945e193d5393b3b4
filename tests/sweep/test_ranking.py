import pytest

from pipeline.core.errors import UserError
from pipeline.store.sweep import SweepSummary, TrialRecord, read_summary, write_summary
from pipeline.sweep.ranking import rank, show_ranking, varying_keys


def test_a_point_with_a_failed_seed_cannot_win():
    scores = {"lucky": [0.99, None], "steady": [0.7, 0.8], "poor": [0.6, 0.5]}
    trials = [
        TrialRecord(
            number=0,
            folder=f"{name}{seed}",
            overrides=[f"model={name}", f"seed={seed}"],
            status="finished" if score else "failed",
            objective=score,
            direction="max",
        )
        for name, seeds in scores.items()
        for seed, score in enumerate(seeds)
    ]
    rank(summary := SweepSummary(trials=trials))
    assert [row.trials[0] for row in summary.ranking] == ["steady1", "poor0", "lucky0"]
    assert (summary.winner, summary.objective) == ("steady1", 0.75)


def test_only_what_differs_is_shown():
    assert varying_keys([["a=1", "b=1e-2", "+c=1"], ["a=2", "b=0.01"]]) == ("a", "c")


def test_sweep_json_holds_no_password_and_damage_is_named(tmp_path):
    write_summary(tmp_path, SweepSummary(overrides=["tracking.uri=http://me:secret@127.0.0.1"]))
    assert read_summary(tmp_path).overrides == ["tracking.uri=http://127.0.0.1"]
    for text, message in [("{", "is damaged"), ('{"format": 99}', "Upgrade")]:
        (tmp_path / "sweep.json").write_text(text)
        with pytest.raises(UserError, match=message):
            read_summary(tmp_path)


@pytest.mark.parametrize(
    ("key", "objective", "holds"),
    [
        ("model.loss.delta", "loss", False),
        ("model.loss", "rmse", True),
        ("optimizer.lr", "loss", True),
    ],
)
def test_different_losses_are_not_one_measure(key, objective, holds, capsys):
    trials = [
        TrialRecord(
            number=value,
            folder=str(value),
            overrides=[f"{key}={value}"],
            settings={key: value},
            status="finished",
            objective=value,
            objective_name=f"validation/{objective}",
        )
        for value in (1, 2)
    ]
    rank(summary := SweepSummary(trials=trials))
    show_ranking(summary)
    assert ("the ranking does not hold" not in capsys.readouterr().err) == holds
