"""Mistakes exit 2 before anything runs, and swept overrides make branches."""

from pathlib import Path

import pytest

from pipeline.report.workflow import branch_tables
from pipeline.store.workflow import StageOutcome, StageResult, WorkflowRecord
from pipeline.workflow.definition import read_definition
from pipeline.workflow.stage import override_with_paths

GOOD = "good: {call: steps.make}\n"
TRAIN = 'a: {train: [data=table, "data.path=${stage:good}/x.csv", data.target=y%s]}\n'
MODEL = TRAIN % ""


@pytest.mark.parametrize(
    ("stages", "words", "message"),
    [
        ('a: {eval: ["${stage:b}"]}\nb: {eval: ["${stage:a}"]}', [], "cycle: a -> b -> a"),
        ('a: {eval: ["${stage:godo}"]}', [], "no stage 'godo'. Did you mean 'good'?"),
        ("a: {trian: []}", [], "Did you mean 'train'?"),
        ("a: {train: [], call: steps.make}", [], "exactly one of"),
        (GOOD, [], "duplicate key good"),
        ("a: {train: [data.path=${stage:good}]}", [], "Put quotes around"),
        ("a: {train: [seed=0,1]}", [], "split 'seed=0,1' into two words"),
        ("../a: {train: []}", [], "name a stage with a letter"),
        (TRAIN % ", optimizer.lrr=1", [], "Did you mean 'optimizer.lr'?"),
        (TRAIN % ', "optimizer.lr=0.1,-1"', [], "optimizer.lr=-1"),
        (TRAIN % ", hydra.run.dir=x", [], "the workflow chooses a stage's folder"),
        ("a: {train: [experiment=r]}", [], "data.path: ${stage:...} works only in the words"),
        (MODEL, ["a.model.hiden=[1]"], "Did you mean 'model.hidden'?"),
        (MODEL, ["a.optimizer=adamw,sgd", "a.optimizer.momentun=0.8,0.9"], "optimizer.momentun"),
        (MODEL, ["a.seed=0,-1"], "a [a.seed=-1]: seed"),
        (MODEL + 'b: {eval: ["${stage:a}", eval.test.metrix=f1]}', [], "b: eval.test.metrix"),
        (MODEL + 'b: {export: ["${stage:a}", "exporter=[onxx]"]}', [], "Did you mean 'onnx'?"),
        (MODEL + 'b: {predict: ["${stage:a}", no.csv, -o, p.csv]}', [], "no file 'no.csv'"),
        (MODEL + 'b: {predict: ["${stage:a}", steps.py, -o, mine.csv]}', [], "is left alone"),
        (MODEL + 'b: {promote: ["${stage:a}", churn]}', [], "a model's name and an alias"),
        ('b: {eval: ["${stage:good}"]}', [], "trains no single model"),
        ("a: {compare: [adamw, sgd, sgd.lrr=1]}", [], "optimizer.lrr"),
        ("a: {call: steps.mkae}", [], "Did you mean 'steps.make'?"),
        ('a: {call: steps.make, arguments: {size: "${file:no.csv}"}}', [], "no file 'no.csv'"),
        ('a: {call: steps.make, arguments: {size: "${stag:good}"}}', [], "cannot read"),
        ("", ["good.sise=1"], "no argument 'sise'. Did you mean 'size'?"),
        ("", ["god.size=1"], "no stage 'god'"),
        ("", ["--force", "god"], "no stage 'god'"),
        ("", ["hydra.launcher.jobs=1"], "Hydra has no such key"),
    ],
)
def test_a_mistake_in_any_stage_stops_all(flow, stages, words, message):
    flow.write({"steps.py": "def make(out, size=1): ...", "flow": GOOD + stages, "mine.csv": "x"})
    recipe = "{defaults: [override /data: table], data: {path: '${stage:good}', target: y}}"
    flow.write({"experiments/r.yaml": recipe})
    flow.run(*words, code=2)
    assert message in flow.outcome.err
    assert not Path("runs").exists()


def test_branches_share_what_lies_upstream_and_join_at_a_promotion(flow):
    stages = """
        clean: {call: steps.clean, arguments: {rate: 1e-3, since: 2025-01-01}}
        pretrain: {train: ["data.path=${stage:clean}", seed=7]}
        tune: {train: "model.init_from=${stage:pretrain} optimizer.lr=0.1,0.2"}
        release: {promote: ["${stage:tune}", a@b]}
    """
    flow.write({"flow": stages})
    overrides = ["pretrain.seed=0,1", "tune.data.path=${file:a b},${file:c}"]
    clean, *pretrains, _, _, _, last, release = read_definition("flow", overrides).stages
    assert clean.arguments == {"rate": 0.001, "since": "2025-01-01"}
    assert [stage.words[1:] for stage in pretrains] == [["seed=0"], ["seed=1"]]
    assert last.after == {"pretrain": ["pretrain [pretrain.seed=1]"]}
    assert last.words[1:] == ["optimizer.lr=0.1,0.2", "data.path=${file:c}"]
    assert len(release.after["tune"]) == 4


def test_a_branch_gets_only_the_keys_that_its_choice_has(flow):
    stages = """
        fit: {train: [optimizer.nesterov=true]}
        score: {eval: ["${stage:fit}"]}
    """
    flow.write({"flow": stages})
    overrides = ["fit.optimizer=adamw,sgd", "fit.optimizer.momentum=0.8,0.9"]
    *fits, score, _, _ = read_definition("flow", overrides).stages
    assert [stage.words for stage in fits] == [
        ["optimizer=adamw"],
        ["optimizer.nesterov=true", "optimizer=sgd", "optimizer.momentum=0.8"],
        ["optimizer.nesterov=true", "optimizer=sgd", "optimizer.momentum=0.9"],
    ]
    assert score.after == {"fit": ["fit [fit.optimizer=adamw]"]}
    assert len(flow.why(*overrides)) == 6

    result = StageResult(path="", digest="", scores={"loss": 1})
    outcomes = [
        StageOutcome(name="fit", kind="train", branch=s.branch, result=result) for s in fits
    ]
    [(_, table, _)] = branch_tables(WorkflowRecord(name="flow", stages=outcomes))
    assert [row[:2] for row in table.rows[:2]] == [["adamw", "(not set)"], ["sgd", "0.8"]]


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("k=${file:a, b (1).csv}", "k='a, b (1).csv'"),
        ("k=${stage:s}/a,${stage:s}/b", "k='runs/s/a','runs/s/b'"),
        ("k=[${stage:s}/${oc.env:X},1]", "k=['runs/s/${oc.env:X}',1]"),
        ("k={path:${stage:s}}", "k={path:'runs/s'}"),
        ("k='${stage:s}/a b'", "k='runs/s/a b'"),
    ],
)
def test_a_path_stays_one_value_in_an_override(word, expected):
    assert override_with_paths(word, {"s": "runs/s"}) == expected
