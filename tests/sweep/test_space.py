import math
import random
import statistics

import pytest
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import OmegaConf

from pipeline.core.config.choices import SearchOptions
from pipeline.core.config.compose import Composer, TrialComposer
from pipeline.store.sweep import TrialRecord
from pipeline.sweep.ranking import varied_settings
from pipeline.sweep.search import Sampler
from pipeline.sweep.space import dimension, grid, read_arguments, sobol

SPACE = [
    "lr=tag(log,interval(1e-6,1))",
    "width=range(8,65,8)",
    "depth=int(interval(1,3))",
    "hidden=choice([8],[8,8])",
]


def test_a_grid_has_hydras_points_in_hydras_order():
    texts = ["a=1,2", "+b=range(0,1,0.25)", "c=[1,2],[3]", "d='x,y',z", "e=sort(3,1)", "~f", "g=1"]
    theirs = BasicSweeper.split_arguments(OverridesParser.create().parse_overrides(texts), None)
    # Hydra spells a deletion with a value, which the key need not have.
    expected = [[text.removesuffix("=null") for text in point] for point in theirs[0]]
    assert grid(read_arguments(None, texts)) == expected


def test_the_command_line_wins_over_params():
    params = {"optimizer": {"lr": "1,2"}, "seed": "3,4", "model.hidden": [8, 8]}
    assert grid(read_arguments(params, ["seed=5"])) == [
        [f"optimizer.lr={lr}", "seed=5", "model.hidden=[8,8]"] for lr in (1, 2)
    ]


def test_a_job_is_composed_as_hydra_would(project):
    composer = Composer()
    loader, master = composer.loader, composer.compose([], RunMode.MULTIRUN)
    jobs, draw = TrialComposer(loader, master), random.Random(0)
    values = ["seed=3", "optimizer.lr=0.5", "~monitor.early_stopping", "+tracking.tags.a=b"]
    values += ["model.hidden=[3]", "+eval.other.path=x", "export_name=s${seed}", "++extra=1"]
    for number in range(6):
        point = [*draw.sample(values, 4), *draw.choice([[], ["optimizer=sgd"]])]
        ours, theirs = jobs.compose(point, number), loader.load_sweep_config(master, point)
        theirs.hydra.job.id, theirs.hydra.job.num = str(number), number
        theirs.hydra.sweep.subdir = str(number)
        theirs.hydra.runtime.output_dir = str(project / master.hydra.sweep.dir / str(number))
        assert OmegaConf.to_container(ours) == OmegaConf.to_container(theirs)


def search(sampler, seed, count, score=lambda settings: 0.0, space=SPACE):
    dimensions = [dimension(override) for override in read_arguments(None, space)]
    trials = []
    for number in range(count):
        options = SearchOptions(sampler=sampler, seed=seed)
        point = next(Sampler(dimensions, options).candidates(trials))
        outcome = score(varied_settings(point))
        trials.append(
            TrialRecord(
                number=number, folder="", overrides=point, objective=outcome, direction="max"
            )
        )
        trials[-1].status = "failed" if outcome is None else "finished"
    return [varied_settings(trial.overrides) for trial in trials]


@pytest.mark.parametrize("sampler", ["tpe", "random", "quasi_random"])
def test_samplers_are_seeded_and_stay_in_the_space(sampler):
    points = search(sampler, 0, 12)
    assert points == search(sampler, 0, 12) != search(sampler, 1, 12)
    for point in points:
        assert 1e-6 <= point["lr"] <= 1
        assert point["width"] in range(8, 65, 8)
        assert repr(point["depth"]) in "123"
        assert point["hidden"] in ([8], [8, 8])
    assert min(point["lr"] for point in points) < 1e-3


def test_tpe_nears_a_maximum_and_shuns_what_fails():
    def score(settings):
        return None if settings["lr"] > 1e-2 else -abs(math.log10(settings["lr"]) + 4)

    def late_distance(sampler):
        rates = [
            p["lr"] for seed in range(3) for p in search(sampler, seed, 25, score, SPACE[:1])[12:]
        ]
        return statistics.median(abs(math.log10(rate) + 4) for rate in rates)

    assert late_distance("tpe") < late_distance("random") / 2


def test_quasi_random_points_cover_evenly_and_only_grow():
    dimensions = [dimension(override) for override in read_arguments(None, SPACE)]
    points = sobol(dimensions, 8, seed=1)
    assert sorted(varied_settings(point)["width"] for point in points) == list(range(8, 65, 8))
    assert sobol(dimensions, 11, seed=1)[:8] == points
