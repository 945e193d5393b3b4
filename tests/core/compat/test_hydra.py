"""Hydra's private names still do what we rely on, judged by its public `compose`."""

import pytest
from hydra import compose, initialize_config_dir
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import JobReturn, JobStatus
from hydra.errors import ConfigCompositionException
from hydra.types import RunMode
from omegaconf import OmegaConf

from pipeline.core.compat import hydra as compat
from pipeline.core.config.choices import PRIMARY_CONFIG
from pipeline.core.config.compose import Composer

VALUES = ["size.width=3", "+depth=${hydra:job.config_name}"]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "size").mkdir()
    (tmp_path / "size/small.yaml").write_text("width: 1")
    (tmp_path / "main.yaml").write_text("defaults: [{size: small}, _self_]\nname: a")
    return tmp_path


def test_the_loader_shows_each_file_before_the_values_are_overridden(folder):
    seen = []

    class Watching(compat.Loader):
        def after_merge(self, composed, files):
            seen.extend([composed.size.width, *((f.path, f.package, f.groups) for f in files)])

    composed = Watching([f"file://{folder}"]).load_configuration("main", VALUES, RunMode.RUN)
    assert seen == [1, ("size/small", "size", []), ("main", "", ["size"])]
    assert composed.size.width == 3


def test_values_apply_to_a_copy_as_compose_applies_them(folder):
    with initialize_config_dir(str(folder), version_base="1.3"):
        base, expected = (
            compose("main", texts, return_hydra_config=True) for texts in ([], VALUES)
        )
    parsed = OverridesParser.create().parse_overrides(VALUES)
    changed = compat.with_values(base, parsed)
    assert (changed.size, base.size.width) == (expected.size, 1)
    with compat.as_current(changed):
        assert changed.depth == "main"
        assert compat.override_dirname(changed, parsed[:1]) == "size.width=3"
    assert not HydraConfig.initialized()


def test_remembered_choices_give_what_hydra_composes_anew(project, monkeypatch):
    shared = ["hydra.run.dir=a", "optimizer=sgd", "hydra.sweep.dir=b", "+monitor=phase"]
    cases = [("", "seed=1"), ("", "optimizer.lr=1,2 ~eval.test +a.b=1"), ("lr: 7", "seed=2")]
    for number, (preset, values) in enumerate(cases):
        (project / f"{number}/conf/optimizer").mkdir(parents=True)
        monkeypatch.chdir(project / str(number))
        if preset:
            (project / f"{number}/conf/optimizer/sgd.yaml").write_text(preset)
        composer, texts = Composer(), [*values.split(), *shared]
        arguments = (PRIMARY_CONFIG, texts, RunMode.MULTIRUN)
        with composer.explained(texts):
            ours = composer.loader.load_configuration(*arguments)
            again = composer.loader.load_configuration(*arguments)
            with monkeypatch.context() as patch:
                patch.setattr(compat._Repository, "remembered", lambda *_: None)
                theirs = compat.ConfigLoaderImpl.load_configuration(composer.loader, *arguments)
        assert OmegaConf.to_container(ours) == OmegaConf.to_container(theirs)
        assert OmegaConf.to_container(again) == OmegaConf.to_container(theirs)
        assert OmegaConf.get_type(ours.hydra.job) is OmegaConf.get_type(theirs.hydra.job)
    assert ours.optimizer.lr == 7


def test_only_a_sweep_may_leave_a_group_open(folder):
    (folder / "main.yaml").write_text("defaults:\n  - size: ???")
    loader = compat.Loader([f"file://{folder}"])
    loader.load_configuration("main", [], RunMode.MULTIRUN)
    with pytest.raises(ConfigCompositionException, match="You must specify 'size'"):
        loader.load_configuration("main", [], RunMode.RUN)


def test_a_jobs_error():
    job, error = JobReturn(status=JobStatus.FAILED), ValueError()
    job.return_value = error
    assert compat.job_error(job) is error
