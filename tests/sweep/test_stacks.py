import os
import pydoc
import random
import signal
from dataclasses import replace

import psutil
import pytest
import torch
from hydra.types import RunMode

from pipeline.core.config.compose import Composer
from pipeline.sweep.folder import JobMaker
from pipeline.sweep.schedule import stack

STACKED = ["trainer=stacked", "model.dropout=0.2", "checkpoint.every_n_steps=4"]


@pytest.fixture
def make(project):
    composer = Composer()
    maker = JobMaker(composer, composer.compose([], RunMode.MULTIRUN))
    return lambda points: [maker.job(point.split(), n) for n, point in enumerate(points)]


def processes_of(sweep):
    """How many processes trained, and the most trials in one. The trap counts its starts."""
    counts = [int(file.read_text().split()[1]) for file in sweep.path.glob("*/starts")]
    return counts.count(1), max(counts)


def test_stacks_hold_like_trials_and_fill_the_slots(make):
    def sizes(jobs, slots):
        return [len(jobs) for jobs in stack(jobs, slots)]

    narrow = make(
        f"trainer=stacked trainer.trials_per_stack=32 seed={n} model.dropout=0.{n % 3}"
        for n in range(7)
    )
    narrow *= 10
    assert sizes(narrow[:64], 2) == [32, 32]
    assert sizes(narrow, 2) == [17, 18, 17, 18]
    assert sizes(narrow[:3], 8) == [1, 1, 1]

    kinds = ["trainer=stacked", "trainer=stacked model.hidden=[3]", "trainer=lightning"]
    kinds += ["trainer=stacked data.split_seed=1", "trainer=stacked trainer.trials_per_stack=2"]
    pool = [replace(job, number=n, folder=str(n)) for n, job in enumerate(make(kinds) * 6)]
    draw = random.Random(0)
    for _ in range(50):
        jobs = draw.sample(pool, draw.randint(1, len(pool)))
        stacks = stack(jobs, slots := draw.randint(1, 5))
        assert sorted(j.number for s in stacks for j in s) == sorted(j.number for j in jobs)
        assert all(len({" ".join(job.overrides) for job in s}) == 1 for s in stacks)
        assert all(len(s) <= s[0].config.trainer.stack_size for s in stacks)
        assert max(map(len, stacks)) <= -(-len(jobs) // slots)


@pytest.mark.parametrize("launcher", ["hydra/launcher=local", "hydra/launcher=joblib"])
def test_a_crash_in_a_stack_fails_only_the_trial_that_caused_it(cli, sweep, children, launcher):
    trap = ["monitor.trap.does=segfault", "monitor.trap.seeds=[1]", "hydra.launcher.n_jobs=1"]
    assert cli(*sweep.command(*STACKED, *trap, launcher, "seed=0,1,2")).code == 1
    assert sweep.statuses == ["finished", "failed", "finished"]
    assert "SIGSEGV" in sweep.result(1)["error"]
    assert sweep.starts(2) == [0, 4]
    assert [status for _, status in children(sweep)[1]] == ["FINISHED", "FAILED", "FINISHED"]
    assert cli("train", *sweep.quick, *STACKED, "seed=2", "hydra.run.dir=alone").code == 0
    sweep.assert_equal(2, "alone")


@pytest.mark.parametrize(
    "place", ["run.parts.build_model", "components.trainers.stacked.trial.build_loss"]
)
def test_the_trials_of_a_stack_that_outgrows_the_memory_go_on_alone(cli, sweep, monkeypatch, place):
    build, callers = pydoc.locate(f"pipeline.{place}"), []

    def with_room_for_one(*args, **options):
        callers.append(os.getpid())
        if callers.count(os.getpid()) > 1:
            torch.empty(2**60, dtype=torch.uint8)
        return build(*args, **options)

    with monkeypatch.context() as crowded:  # The trials' processes are forks of this one.
        crowded.setattr(f"pipeline.{place}", with_room_for_one)
        assert cli(*sweep.command(*STACKED, "hydra.launcher.n_jobs=1", "seed=0,1")).code == 0
    assert sweep.statuses == ["finished", "finished"]
    assert "trainer.trials_per_stack" in (sweep.path / "1/output.log").read_text()
    assert cli("train", *sweep.quick, *STACKED, "seed=1", "hydra.run.dir=alone").code == 0
    sweep.assert_equal(1, "alone")


@pytest.mark.parametrize("launcher", ["hydra.launcher.n_jobs=1", "hydra/launcher=basic"])
def test_a_search_prunes_within_a_stack(cli, sweep, launcher):
    search = ["hydra/sweeper=search", "hydra.sweeper.n_trials=4", "hydra.sweeper.pruner=halving"]
    space = ["optimizer.lr=tag(log,interval(1e-4,1e-1))", "hydra.sweeper.sampler=quasi_random"]
    often = "eval.validation.every_n_steps=2"
    assert cli(*sweep.command("trainer=stacked", launcher, *search, *space, often)).code == 0
    assert processes_of(sweep) == (1, 4)
    rates = [trial["settings"]["optimizer.lr"] for trial in sweep.summary["trials"]]
    assert sweep.summary["winner"] == str(rates.index(max(rates)))
    assert "pruned" in sweep.statuses


def test_a_killed_stack_resumes_exactly(cli, spawn, sweep):
    trap = ["monitor.trap.does=await_signal", "monitor.trap.seeds=[1]", "hydra.launcher.n_jobs=1"]
    command = spawn(*sweep.command(*STACKED, *trap, "seed=0,1,2"))
    command.wait_until(lambda: sweep.is_waiting(1))
    family = psutil.Process(command.pid).children(recursive=True)
    command.send(signal.SIGKILL)
    sweep.await_end(family)
    sweep.mend()
    assert cli("resume", "sweep", "hydra.launcher.n_jobs=2").code == 0
    assert [sweep.starts(trial) for trial in range(3)] == [[0, 4]] * 3
    assert cli("train", *sweep.quick, *STACKED, "seed=1", "hydra.run.dir=alone").code == 0
    sweep.assert_equal(1, "alone")
