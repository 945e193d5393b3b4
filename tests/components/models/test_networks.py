import numpy as np
import onnxruntime
import pytest
import torch
from pydantic import ValidationError
from torch.nn import functional

from pipeline.components.export.torch_program import to_onnx
from pipeline.components.models.build import build_model
from pipeline.components.models.networks import AsImage
from pipeline.components.models.specs import CNN, MLP, Linear, Transformer
from pipeline.core.errors import UserError
from pipeline.core.plugin.config import Config
from pipeline.core.plugin.data import Schema

TEXT = Schema(task="next_token", input_shape=(6,), input_dtype="int64", outputs=256)


def classes(*shape, categories=()):
    return Schema(task="classification", input_shape=shape, outputs=3, categories=categories)


def build(spec, schema):
    torch.manual_seed(0)
    return build_model(Config.model_construct(model=spec), schema)


def random_rows(schema, count):
    if schema.input_dtype == "int64":
        return torch.randint(256, (count, *schema.input_shape))
    rows = torch.randn(count, *schema.input_shape)
    for column, size in enumerate(schema.categories, -len(schema.categories)):
        rows[:, column] = torch.randint(size, (count,))
    return rows


def test_the_default_mlp_has_only_layers_that_do_something():
    layers = [type(layer).__name__ for layer in build(MLP(), classes(5))]
    assert layers == ["Linear", "ReLU", "Linear", "ReLU", "Linear"]


@pytest.mark.parametrize("spec", [MLP, CNN])
@pytest.mark.parametrize("hidden", [[], [8]])
def test_dropout_acts_in_training_only_and_keeps_the_names_of_the_weights(spec, hidden):
    plain, dropping = (build(spec(hidden=hidden, dropout=p), classes(12)) for p in (0, 0.5))
    dropping.load_state_dict(plain.state_dict())
    rows = torch.randn(9, 12)
    assert not torch.equal(plain(rows), dropping(rows))
    assert torch.equal(plain.eval()(rows), dropping.eval()(rows))


@pytest.mark.parametrize("plain", [0, 2])
def test_linear_is_linear_in_the_one_hot_features(plain):
    schema = classes(plain + 2, categories=(40, 50))
    model, rows = build(Linear(), schema), random_rows(schema, 7)
    state = {name: torch.randn_like(value) for name, value in model.state_dict().items()}
    assert list(state) == ["weight", "bias", "tables.0.weight", "tables.1.weight"]
    model.load_state_dict(state)
    one_hot = [
        functional.one_hot(rows[:, plain + n].long(), size) for n, size in enumerate((40, 50))
    ]
    matrix = torch.cat([state["weight"].T, state["tables.0.weight"], state["tables.1.weight"]])
    expected = torch.cat([rows[:, :plain], *one_hot], dim=1) @ matrix + state["bias"]
    torch.testing.assert_close(model(rows), expected)


def test_category_codes_are_names_and_not_amounts():
    schema = classes(3, categories=(100,))
    model = build(MLP(), schema)
    model(torch.tensor([[0.5, 0.5, 7.0], [0.5, 0.5, 99.0]])).square().sum().backward()
    assert model.embeddings[0].weight.grad.any(dim=1).nonzero().flatten().tolist() == [7, 99]


@pytest.mark.parametrize(
    ("shape", "dimensions", "seen_as"),
    [
        ((1,), None, (1, 1, 1)),
        ((40,), None, (1, 1, 40)),
        ((3, 50), None, (3, 1, 50)),
        ((3, 50), 2, (1, 3, 50)),
        ((9, 7), None, (1, 9, 7)),
        ((9, 7), 1, (9, 1, 7)),
        ((1, 8, 8), None, (1, 8, 8)),
        ((9, 7, 3), None, (3, 9, 7)),
    ],
)
def test_the_cnn_tells_signals_from_images(shape, dimensions, seen_as):
    model = build(CNN(channels=[2, 2, 2, 2], dimensions=dimensions), classes(*shape))
    rows = torch.randn(5, *shape)
    assert model.image(rows).shape == (5, *seen_as)
    assert model(rows).shape == (5, 3)


def test_the_transformer_never_looks_ahead():
    model, tokens = build(Transformer(width=8), TEXT), random_rows(TEXT, 2)
    changed = tokens.clone()
    changed[:, 3] = (changed[:, 3] + 1) % 256
    differs = (model(tokens) != model(changed)).any(dim=2).all(dim=0)
    assert differs.tolist() == [False, False, False, True, True, True]
    torch.testing.assert_close(model(tokens[:, :3]), model(tokens)[:, :3])


@pytest.mark.parametrize(
    ("spec", "schema", "message"),
    [
        (MLP(name="mlp"), TEXT, "model=mlp reads numbers.*model=transformer"),
        (Transformer(), classes(4), "needs data=text"),
        (CNN(), classes(2, 3, 4, 5), r"cannot read rows of shape \[2, 3, 4, 5\]"),
    ],
)
def test_a_model_refuses_data_that_it_cannot_read(spec, schema, message):
    with pytest.raises(UserError, match=message):
        build(spec, schema)


def test_sizes_that_cannot_be_built_are_refused_by_the_spec():
    with pytest.raises(ValidationError, match=r"multiple of model\.heads"):
        Transformer(width=10, heads=4)
    with pytest.raises(ValidationError, match="should be odd"):
        CNN(kernel_size=4)


class Together(torch.nn.Module):
    """Several models as one graph, since each ONNX export takes seconds."""

    def __init__(self, models):
        super().__init__()
        self.models = torch.nn.ModuleList(models)

    def forward(self, inputs):
        return [model(rows) for model, rows in zip(self.models, inputs, strict=True)]


def test_the_models_export_with_a_free_batch_size():
    """The tests of the formats export the transformer, and a CNN on images."""
    cases = [
        (MLP(hidden=[4], batch_norm=True, dropout=0.1), classes(3, categories=(30,))),
        (Linear(), classes(3, categories=(30,))),
        (Linear(), classes(1, categories=(30,))),
        (CNN(channels=[2], hidden=[], global_pool=True), classes(11)),
    ]
    model = Together([build(*case) for case in cases]).eval()
    batch = torch.export.Dim("batch")
    example = [random_rows(schema, 4) for _, schema in cases]
    program = torch.export.export(model, (example,), dynamic_shapes=([{0: batch}] * len(cases),))
    graph = to_onnx(program)
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    for count in (1, 2, 37):
        inputs = [random_rows(schema, count) for _, schema in cases]
        feeds = {n.name: rows.numpy() for n, rows in zip(session.get_inputs(), inputs, strict=True)}
        expected = model(inputs)
        torch.testing.assert_close(program.module()(inputs), expected)
        for got, wanted in zip(session.run(None, feeds), expected, strict=True):
            np.testing.assert_allclose(got, wanted.detach(), atol=1e-5)


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize(
    "shape", [(9,), (2, 9), (8, 7), (1, 8, 7), (3, 8, 7), (8, 7, 3), (8, 7, 1)]
)
def test_images_lie_in_memory_as_channels_last_and_pass_through_vmap(rows, shape):
    layer, inputs = AsImage(shape, None), torch.randn(rows, *shape)
    images = inputs.movedim(3, 1) if shape[-1] <= 3 else inputs.reshape(rows, *layer.shape)
    expected = torch.empty(images.shape, memory_format=torch.channels_last).copy_(images)
    assert layer(inputs).stride() == expected.stride()
    assert torch.equal(layer(inputs), expected)
    assert torch.equal(torch.vmap(layer)(inputs[None])[0], expected)
