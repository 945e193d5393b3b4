import pytest

from pipeline.compare.curves import may_give_speedup
from pipeline.compare.plan import plan
from pipeline.compare.request import read_suite, sort_arguments
from pipeline.core.config.compose import Composer
from pipeline.core.errors import UserError


def planned(words, suite=None):
    composer, words = Composer(), words.split()
    overrides = [word for word in words if "=" in word]
    names = [word for word in words if word not in overrides]
    workloads = read_suite(suite) if suite else {}
    arguments = sort_arguments(composer, names, overrides)
    return plan(composer, arguments, workloads)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def values(entry, index=0):
    points = entry.space.points(0, 3, 3, 0)
    return sorted(float(point.overrides[index].partition("=")[2]) for point in points)


def test_no_recipe_reaches_an_optimizer_and_nothing_stops_early(project):
    write(project / "conf/optimizer/tuned.yaml", "defaults: [adamw]\nweight_decay: 0.7")
    write(project / "conf/config.yaml", "optimizer: {eps: 0.5}")
    write(
        project / "experiments/r.yaml",
        "defaults: [{override /optimizer: tuned}, {override /scheduler: cosine}]\n"
        "optimizer: {lr: 7, momentum: 0.1, groups: [{pattern: '*.bias', weight_decay: 0}]}\n"
        "monitor: {early_stopping: {patience: 1}, clock: {name: time_limit}}\n"
        "trainer: {max_steps: 11}",
    )
    [workload] = planned("adamw sgd tuned experiment=r")
    adamw, sgd, tuned = (entry.config.optimizer for entry in workload.entries)
    assert adamw == type(adamw)(name="adamw")
    assert sgd == type(sgd)(name="sgd")
    assert tuned == type(adamw)(name="adamw", weight_decay=0.7)
    assert workload.name == "r"
    for entry in workload.entries:
        assert list(entry.config.monitor) == ["progress"]
        assert (entry.config.scheduler.name, entry.config.trainer.max_steps) == ("cosine", 11)
        assert workload.differences(entry) == []
        assert entry.dropped["optimizer.lr"] == 7
        assert entry.dropped["monitor.early_stopping.patience"] == 1
        assert ("optimizer.weight_decay" in entry.dropped) == (entry.label != "tuned")


def test_overrides_for_all_and_for_one(project):
    [workload] = planned(
        "sgd plain:sgd plain.momentum=0 plain.weight_decay=0.2 optimizer.weight_decay=0.1 "
        "sgd.momentum=0.5,0.8,0.9 plain.lr=0.5 plain.scheduler=cosine"
    )
    sgd, plain = workload.entries
    assert list(sgd.space.sweeps) == ["optimizer.lr", "optimizer.momentum"]
    assert values(sgd, 1) == [0.5, 0.8, 0.9]
    assert sgd.config.optimizer.weight_decay == 0.1
    own = plain.config.optimizer
    assert (plain.space.axes, own.lr, own.momentum, own.weight_decay) == ([], 0.5, 0, 0.2)
    assert workload.differences(plain) == ["scheduler"]


def test_experiments_may_be_listed_repeated_or_globbed(project):
    for name in ("a1", "a2", "b"):
        write(project / f"experiments/{name}.yaml", "seed: 1")
    arguments = sort_arguments(
        Composer(), ["adamw", "sgd"], ["experiment=b", "experiment=glob(a*)"]
    )
    assert arguments.experiments == ["experiment=b", "experiment=a1", "experiment=a2"]


def test_classes_by_import_path(project):
    [workload] = planned(
        "torch.optim.RMSprop rms:torch.optim.RMSprop custom rms.alpha=0.5,0.9 "
        "torch.optim.RMSprop.centered=true optimizer._target_=torch.optim.Adadelta",
    )
    first, second, third = (entry.config.optimizer for entry in workload.entries)
    assert (first.import_path, first.lr) == ("torch.optim.RMSprop", 0.01)
    assert (first.arguments, second.arguments) == ({"centered": True}, {"alpha": 0.9})
    assert (third.import_path, third.lr) == ("torch.optim.Adadelta", 1.0)


def test_a_plugin_declares_its_space_and_may_imply_a_schedule(project):
    write(
        project / "plugins/wide.py",
        "from pipeline import hookimpl\n"
        "from pipeline.components.optim.specs import SGD\n"
        "class Wide(SGD):\n"
        "    implies = {'scheduler': 'cosine'}\n"
        "    def search_space(self): return {'momentum': 'interval(0.0,0.6)'}\n"
        "@hookimpl\n"
        "def pipeline_components(): return {'wide': Wide}\n",
    )
    [workload] = planned("adamw wide")
    low, middle, high = values(workload.entries[1])
    assert (low // 0.2, middle // 0.2, high // 0.2) == (0, 1, 2)
    assert workload.differences(workload.entries[1]) == ["scheduler"]


def test_only_a_rate_that_the_user_did_not_type_may_move(project):
    [workload] = planned("adamw sgd sgd.lr=tag(log,interval(0.1,1))")
    assert [bool(entry.space.rate) for entry in workload.entries] == [True, False]


def test_a_rate_is_tried_only_within_the_limits_of_its_spec(project):
    write(
        project / "plugins/capped.py",
        "from pydantic import Field\n"
        "from pipeline import hookimpl\n"
        "from pipeline.components.optim.specs import SGD\n"
        "class Capped(SGD):\n"
        "    lr: float = Field(0.03, le=1)\n"
        "@hookimpl\n"
        "def pipeline_components(): return {'capped': Capped}\n",
    )
    [workload] = planned("capped torch.optim.RMSprop")
    accepted = [[entry.accepts_rate(power) for power in (1, 2)] for entry in workload.entries]
    assert accepted == [[True, False], [True, True]]


def test_the_quick_suite_is_judged_at_the_end_of_a_full_schedule(project):
    workloads = planned("adamw sgd", "quick")
    assert [w.config.model.name for w in workloads] == ["mlp", "mlp", "cnn", "transformer"]
    for workload in workloads:
        config = workload.config
        assert (config.scheduler.name, config.scheduler.final_factor) == ("linear", 0)
        assert config.eval["validation"].every_n_steps > config.trainer.max_steps
        assert workload.curve_spec == "curve"
        assert workload.differences(workload.entries[1]) == []


def test_trials_are_stacked_unless_a_trainer_is_named_or_needed(project):
    write(project / "experiments/r.yaml", "defaults: [{override /trainer: lightning}]")
    for words, trainer in {
        "trainer.max_steps=3": "stacked",
        "trainer=lightning": "lightning",
        "experiment=r": "lightning",
        "trainer.accumulate_grad_batches=2": "lightning",
    }.items():
        [workload] = planned(f"adamw sgd {words}")
        assert [entry.config.trainer.name for entry in workload.entries] == [trainer] * 2, words


def test_the_seeds_take_the_folds_in_turn(project):
    entry = planned("adamw sgd data.folds=3")[0].entries[0]
    folds = [entry.overrides(entry.space.centre(seed))[-2] for seed in (1, 2, 3)]
    assert folds == ["data.fold=1", "data.fold=2", "data.fold=0"]


def test_a_projects_suite_with_several_budgets(project):
    write(
        project / "suites/ours.yaml",
        "shared: [data.batch_size=7, 'trainer.max_steps=1,2']\n"
        "workloads: {a: [model=linear], 2: [trainer.max_steps=3]}",
    )

    def found(words):
        workloads = planned(f"adamw sgd {words}", "ours")
        return {w.name: (w.config.trainer.max_steps, w.config.data.batch_size) for w in workloads}

    assert found("") == {"a, 1 steps": (1, 7), "a, 2 steps": (2, 7), "2": (3, 7)}
    assert (
        list(found("trainer.max_steps=50,200 data.batch_size=8").values())
        == [(50, 8), (200, 8)] * 2
    )


def test_a_swept_key_makes_experiments_and_a_swept_scheduler_is_tuned(project):
    workloads = planned(
        "adamw sgd trainer.max_epochs=2,4 model.hidden=[8],[9] scheduler=wsd,cosine"
    )
    assert [(w.name, w.config.model.hidden, w.config.trainer.max_epochs) for w in workloads] == [
        (f"digits, model.hidden=[{width}], {epochs} epochs", [width], epochs)
        for width in (8, 9)
        for epochs in (2, 4)
    ]
    assert workloads[1].study == "digits, model.hidden=[8]"
    assert "scheduler" in workloads[0].entries[0].space.sweeps


def test_what_a_recipes_preset_sets_is_named_as_dropped(project):
    write(project / "conf/optimizer/tuned.yaml", "defaults: [adamw]\nweight_decay: 0.7")
    write(project / "experiments/r.yaml", "defaults: [{override /optimizer: tuned}]")
    [workload] = planned("adamw sgd experiment=r")
    assert [entry.dropped for entry in workload.entries] == [{"optimizer.weight_decay": 0.7}] * 2
    assert planned("adamw sgd")[0].entries[1].dropped == {}


@pytest.mark.parametrize(
    ("words", "objective", "curves"),
    [
        ("trainer.max_epochs=3", None, [None]),
        ("trainer.max_epochs=1", None, [2]),  # An epoch of the digits has 12 steps.
        ("trainer.max_steps=100 eval.validation.every_n_steps=30", 30, [30]),
        ("trainer.max_epochs=5 eval.validation.every_n_steps=150", 150, [12]),
        ("trainer.max_steps=10,200,400 scheduler=wsd", 10**9, [5, 80, 80]),
        ("trainer.max_epochs=2,4,8 scheduler=wsd", 10**9, [None] * 3),
    ],
)
def test_curves_have_several_points_and_a_speedup_scores_the_last(
    project, words, objective, curves
):
    workloads = planned(f"adamw sgd eval.validation.sample_1_of_n=2 {words}")
    for workload, curve in zip(workloads, curves, strict=True):
        specs = workload.entries[1].config.eval
        own, other = specs["validation"], specs[workload.curve_spec]
        assert (own.every_n_steps, other.every_n_steps) == (objective, curve)
        assert (other.split, other.sample_1_of_n) == ("validation", 2)
        assert workload.scores_last_weights == (objective == 10**9)


def test_a_schedule_that_reads_the_scores_keeps_them(project):
    wsd, constant, plateau = (
        Composer().config([f"scheduler={name}"]) for name in ("wsd", "constant", "plateau")
    )
    assert may_give_speedup([[wsd, wsd, constant]] * 3)
    assert not may_give_speedup([[wsd, wsd, plateau]] * 3)
    assert not may_give_speedup([[wsd, constant]] * 3)


def test_a_suite_sets_every_optimizer_unless_the_comparison_began_without(project):
    write(
        project / "suites/ours.yaml",
        "shared: [optimizer.weight_decay=0.3]\n"
        "workloads: {a: ['optimizer.groups=[{pattern: hidden0, freeze: true}]']}",
    )
    [workload] = planned("adamw sgd sgd.weight_decay=0.5", "ours")
    specs = [entry.config.optimizer for entry in workload.entries]
    assert [(s.weight_decay, s.groups[0].freeze) for s in specs] == [(0.3, True), (0.5, True)]

    composer = Composer()
    arguments = sort_arguments(composer, ["adamw", "sgd"], [])
    [begun] = plan(composer, arguments, read_suite("ours"), suite_sets_optimizers=False)
    assert [entry.config.optimizer.groups for entry in begun.entries] == [[], []]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "A suite is"),
        ("workloads: {a: {data: text}}", "workloads: a: "),
        ("workloads: [", "cannot read suites/bad.yaml"),
        ("workloads: {a: ['seed=1,2']}", "a: seed has several values"),
    ],
)
def test_a_bad_suite(project, text, message):
    write(project / "suites/bad.yaml", text)
    with pytest.raises(UserError, match=message):
        planned("adamw sgd", "bad")


REFUSALS = [
    ("", "two optimizers or more"),
    ("adamw", "two optimizers or more"),
    ("adamw,sgd", "spaces between them"),
    ("adamw adamw", "named twice"),
    ("adamw model:sgd", "is a config key"),
    ("adamww sgd", "Did you mean 'adamw'"),
    ("custom sgd", "name the class itself"),
    ("nowhere.Thing sgd", "no module 'nowhere'"),
    ("adamw sgd optimizer=adam", "name the optimizers alone"),
    ("adamw sgd optimizer._target_=a.B", "name the class itself"),
    ("adamw sgd optimizer.momentum=0.5", "write NAME.KEY"),
    ("sgd adamw sgd.momentun=0.5", "momentum"),
    ("sgd adamw sgd.lr=tag(log,interval(0,1))", "ends above 0"),
    ("adamw sgd model.hiden=3", "Did you mean 'model.hidden'"),
    ("adamw sgd seed=0,1", "--seeds"),
    ("adamw sgd data.batch_size=interval(16,32)", "List them"),
    ("adamw sgd trainer.max_steps=range(1,999)", "over 200 experiments"),
    ("adamw sgd hydra.sweep.dir=x", "-o DIR"),
    ("adamw sgd experiment=none_such", "none_such"),
    ("adamw sgd data.test=0", "needs test rows"),
    ("adamw sgd eval=[validation]", "needs test rows"),
    ("adamw sgd data.validation=0", "picked on validation data"),
    ("adamw sgd +eval=eval_on_train objective=eval_on_train/loss", "picked on validation"),
    ("adamw sgd --suite quik", "Did you mean 'quick'"),
    ("adamw sgd --seeds 1", "--seeds"),
    ("adamw sgd --trials 0", "--trials"),
    ("adamw sgd --trials 99999999", "--trials"),
]


def test_refusals_name_the_fix_and_leave_nothing(cli, project):
    for words, message in REFUSALS:
        outcome = cli("compare", *words.split())
        assert (outcome.code, message in outcome.err) == (2, True), (words, outcome)
        assert not (project / "runs").exists(), words


def test_a_folder_in_use_is_left_alone(cli, project):
    write(project / "notes/a.txt", "mine")
    for taken in ("notes", "notes/a.txt"):
        outcome = cli("compare", "adamw", "sgd", "-o", taken)
        assert (outcome.code, "not an empty folder" in outcome.err) == (2, True)
    assert [file.name for file in (project / "notes").iterdir()] == ["a.txt"]
