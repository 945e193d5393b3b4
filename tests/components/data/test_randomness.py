"""No GPU is needed: a CPU generator stands in for its own."""

import pytest
import torch
from torch.utils.data import TensorDataset

from pipeline.components.data import randomness
from pipeline.components.models.build import load_data
from pipeline.core.config.compose import Composer
from pipeline.core.plugin.data import Plan


@pytest.fixture(params=["cuda", "mps"])
def draw(request, monkeypatch):
    """Draws a number on a stand-in GPU."""
    generator, module = torch.Generator(), getattr(torch, request.param)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: request.param == "cuda")
    monkeypatch.setattr(randomness, "_has_cuda", lambda: request.param == "cuda")
    monkeypatch.setattr(randomness, "_has_mps", lambda: request.param == "mps")
    monkeypatch.setattr(module, "manual_seed", generator.manual_seed)
    monkeypatch.setattr(module, "get_rng_state", generator.get_state)
    monkeypatch.setattr(module, "set_rng_state", generator.set_state)
    if request.param == "cuda":
        monkeypatch.setattr(module, "manual_seed_all", generator.manual_seed)
        monkeypatch.setattr(module, "get_rng_state_all", lambda: [generator.get_state()])
        monkeypatch.setattr(module, "set_rng_state_all", lambda s: generator.set_state(s[0]))
    return lambda: torch.rand((), generator=generator).item()


def test_a_batchs_gpu_draws_depend_on_its_seed_alone(draw):
    def batch(seed):
        draw()
        with randomness.isolated_randomness(seed):
            return draw()

    assert batch(1) == batch(1) != batch(2)


def test_the_gpus_generator_is_saved_and_restored(draw):
    state = randomness.get_random_state()
    expected = draw(), draw()
    randomness.set_random_state(state)
    first = draw()
    with randomness.isolated_randomness(1):
        draw()
    assert (first, draw()) == expected


def test_runs_that_take_turns_keep_their_own_gpu_draws(draw):
    runs, drawn = [randomness.RandomState(3), randomness.RandomState(3)], []
    for run in runs * 2:
        with run:
            drawn.append(draw())
    assert drawn[0] == drawn[1] != drawn[2] == drawn[3]


@pytest.fixture
def late_draw(monkeypatch):
    """Draws on one of two stand-in GPUs. The first draw starts CUDA, by torch's own queue."""
    cuda, generators = torch.cuda, (torch.Generator(), torch.Generator())
    monkeypatch.setattr(randomness, "_has_cuda", lambda: True)
    monkeypatch.setattr(torch._C, "_cuda_init", lambda: None, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", lambda: 2, raising=False)
    stand_ins = {"_initialized": False, "_queued_calls": [], "_cudart": object()}
    stand_ins |= {"_lazy_seed_tracker": type(cuda._lazy_seed_tracker)()}
    for name, value in (stand_ins | {"default_generators": generators}).items():
        monkeypatch.setattr(cuda, name, value)
    monkeypatch.setattr(cuda.random, "device_count", lambda: 2)
    monkeypatch.setattr(cuda.random, "current_device", lambda: 0)

    def draw(gpu=0):
        cuda.init()
        return torch.rand((), generator=generators[gpu]).item()

    return draw


def first_draw(seed):
    return torch.rand((), generator=torch.Generator().manual_seed(seed)).item()


@pytest.mark.parametrize("gpu", [0, 1])
def test_runs_that_were_built_before_cuda_started_draw_from_their_own_seeds(late_draw, gpu):
    runs, drawn = [randomness.RandomState(seed) for seed in (11, 22, 33)], []
    for run in runs:
        with run:
            torch.rand(3)
    for run in runs:
        with run:
            drawn.append(late_draw(gpu))
    assert drawn == [first_draw(11), first_draw(22), first_draw(33)]


def test_a_batch_that_starts_cuda_draws_from_its_seed_and_the_run_from_its_own(late_draw):
    with randomness.RandomState(11):
        with randomness.isolated_randomness(5):
            assert late_draw() == first_draw(5)
        assert late_draw() == late_draw(1) == first_draw(11)


def test_a_state_from_before_cuda_started_is_resumed_at_its_seed(late_draw):
    with randomness.RandomState(11):
        saved = randomness.get_random_state()
    with randomness.RandomState(22):
        randomness.set_random_state(saved)
        assert late_draw() == first_draw(11)


@pytest.mark.parametrize("gpu", [0, 1])
def test_data_that_starts_cuda_is_drawn_from_the_split_seed(project, late_draw, monkeypatch, gpu):
    def rows():
        return TensorDataset(torch.full((20, 1), late_draw(gpu)), torch.arange(20) % 2)

    monkeypatch.setattr(randomness, "rows", rows, raising=False)
    source = ["data=custom", f"data._target_={randomness.__name__}.rows", "data.split_seed=7"]
    train = load_data(Composer().config(source)).splits["train"]
    assert next(train.batches(Plan(1))).inputs.item() == first_draw(7)
