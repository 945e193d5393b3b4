"""No GPU is needed: a CPU generator stands in for its own."""

import pytest
import torch

from pipeline.data import randomness


@pytest.fixture(params=["cuda", "mps"])
def draw(request, monkeypatch):
    """Draws a number on a stand-in GPU."""
    generator, module = torch.Generator(), getattr(torch, request.param)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: request.param == "cuda")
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
