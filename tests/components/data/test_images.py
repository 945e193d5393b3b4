import shutil
import struct
import zlib
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import ExifTags, Image
from scipy.stats import chisquare

import pipeline
from pipeline import DataContext, ImageDataSpec, UserError
from pipeline.components.data.images.read import read_header, read_images
from pipeline.components.data.images.specs import Images
from pipeline.core.plugin.data import ImagePreprocessing, ModelPreprocessing, Plan, Schema
from pipeline.run.saved.export import export_run
from pipeline.store.folder import RunFolder

RED, BLUE, BLACK, WHITE = [255, 0, 0], [0, 0, 255], [0, 0, 0], [255, 255, 255]


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def noise(seed, height=6, width=8):
    return Image.fromarray(
        np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    )


@pytest.fixture
def pets(tmp_path):
    for number in range(30):
        save(noise(number), tmp_path / "pets" / ("cat" if number < 20 else "dog") / f"{number}.png")
    return tmp_path / "pets"


def load(folder, context=None, **options):
    return Images(path=str(folder), **options).load(context or DataContext())


def everything(split, **plan):
    return next(split.batches(Plan(1000, **plan)))


def read(path, height, width, resize="crop"):
    shape, fit = (3, height, width), {"resize": resize}
    schema = Schema(task="classification", input_shape=shape, outputs=2, preprocessing=fit)
    return read_images([path], schema)[0].transpose(1, 2, 0).tolist()


def test_splits_are_stratified_and_scaled_by_the_training_images_alone(pets):
    data = load(pets)
    assert (data.schema.labels, data.schema.input_shape) == (("cat", "dog"), (3, 6, 8))
    counts = {name: everything(s).targets.bincount().tolist() for name, s in data.splits.items()}
    assert counts == {"train": [16, 8], "validation": [2, 1], "test": [2, 1]}
    mean, deviation = data.sample.mean((0, 2, 3)), data.sample.std((0, 2, 3))
    np.testing.assert_allclose(data.schema.input_mean, mean, rtol=1e-5)
    expected = (data.sample - mean[:, None, None]) / deviation[:, None, None]
    np.testing.assert_allclose(everything(data.splits["train"]).inputs, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("mode", "colour", "name", "expected"),
    [
        ("1", 1, "a.png", WHITE),
        ("L", 100, "a.JPG", [100] * 3),
        ("I;16", 100 * 257, "a.png", [100] * 3),
        ("I;16", 100 * 257, "a.tif", [100] * 3),
        ("P", (255, 0, 0), "a.gif", RED),
        ("CMYK", (0, 255, 255, 0), "a.tif", RED),
        ("RGBA", (0, 0, 255, 255), "a.png", BLUE),
        ("RGBA", (0, 0, 255, 0), "a.png", WHITE),
        ("LA", (0, 0), "a.png", WHITE),
    ],
)
def test_every_mode_gives_the_colour_that_a_viewer_shows(tmp_path, mode, colour, name, expected):
    assert read(save(Image.new(mode, (9, 5), colour), tmp_path / name), 1, 1) == [[expected]]


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp"])
def test_a_photo_taken_sideways_is_turned_upright(tmp_path, name):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    path = save(noise(0).rotate(90, expand=True), tmp_path / name, exif=exif, lossless=True)
    assert read_header(path) == (3, 6, 8, 8)
    assert read(path, 6, 8) == np.asarray(noise(0)).tolist()


def test_the_three_ways_to_resize(tmp_path):
    path = save(Image.fromarray(np.uint8([[RED, BLUE, RED]])), tmp_path / "a.png")
    assert read(path, 1, 1, "crop") == [[BLUE]]
    assert read(path, 3, 3, "pad") == [[BLACK] * 3, [RED, BLUE, RED], [BLACK] * 3]
    assert read(path, 3, 3, "stretch") == [[RED, BLUE, RED]] * 3


def test_the_default_shape_follows_the_usual_image(tmp_path):
    for number, size in enumerate([(200, 100), (200, 100), (5, 900)]):
        save(Image.new("L", size, number), tmp_path / f"class {number}" / "deeper" / "a.png")
    whole = {"validation": 0, "test": 0}
    assert load(tmp_path, **whole).schema.input_shape == (1, 32, 64)
    assert load(tmp_path, size=[5, 7], channels=3, **whole).sample.shape == (3, 3, 5, 7)


def test_stray_files_and_a_move_change_nothing_but_content_does(pets):
    clean = load(pets)
    pets = pets.rename(pets.with_name("moved é"))
    for name in ["cat/._0.png", ".thumbnails/0.png", "__MACOSX/cat/0.png", "dog/Thumbs.db"]:
        (pets / name).parent.mkdir(parents=True, exist_ok=True)
        (pets / name).write_text("not an image")
    cluttered = load(pets)
    assert (cluttered.fingerprint, cluttered.schema) == (clean.fingerprint, clean.schema)
    assert "Skipped 1 file" in cluttered.notes[1]
    assert "Thumbs.db" in cluttered.notes[1]
    save(noise(99), pets / "cat" / "0.png")
    assert load(pets).fingerprint != clean.fingerprint


@pytest.mark.parametrize("in_memory", [True, False])
@pytest.mark.parametrize("kept_bytes", [0, 100])
def test_an_unreadable_file_is_named_before_training(pets, in_memory, kept_bytes):
    broken = pets / "dog" / "25.png"
    broken.write_bytes(broken.read_bytes()[:kept_bytes])
    with pytest.raises(UserError, match=r"Cannot read the image .*25\.png"):
        load(pets, in_memory=in_memory)


def test_layouts_that_are_not_a_folder_per_class_are_explained(pets):
    with pytest.raises(UserError, match="is not a folder"):
        load(pets / "missing")
    with pytest.raises(UserError, match="no images in class folders"):
        load(pets / "cat")
    (pets / "dog").rename(pets / "train")
    assert load(pets).schema.labels == ("cat", "train")
    with pytest.raises(UserError, match=r"holds splits \(train\)"):
        load(pets.rename(pets.with_name("train")).parent)


def test_other_folders_use_the_training_labels_and_size(pets, tmp_path):
    held = tmp_path / "held"
    save(noise(0, 20, 11), held / "dog" / "a.jpg")
    data = load(pets, test=str(held))
    extra = Images(path=str(pets)).load_split(str(held), data.schema)
    assert data.splits["train"].rows == 27
    assert everything(extra).targets.tolist() == [1]
    assert torch.equal(everything(extra).inputs, everything(data.splits["test"]).inputs)
    shutil.copytree(held / "dog", held / "fox")
    with pytest.raises(UserError, match="fox"):
        load(pets, test=str(held))


def test_decoding_each_batch_gives_the_same_batches(pets):
    kept, streamed = (load(pets, in_memory=keep, crop=1) for keep in (True, False))
    assert streamed.splits["train"].images.dtype == object
    batches = [everything(d.splits["train"], training=True, shuffle=True) for d in (kept, streamed)]
    assert torch.equal(batches[0].inputs, batches[1].inputs)


def test_augmentation_crops_the_padded_image_and_mirrors_it_in_training_only(pets):
    split = load(pets, crop=1, flip=True).splits["train"]
    plain = everything(split).inputs.numpy()
    assert np.array_equal(plain, everything(load(pets).splits["train"], training=True).inputs)
    padded = np.pad(plain, [(0, 0), (0, 0), (1, 1), (1, 1)], "edge")
    choices = [(top, left, step) for top in range(3) for left in range(3) for step in (1, -1)]
    crops = np.stack([padded[..., t : t + 6, s : s + 8][..., ::step] for t, s, step in choices])
    seen = []
    for epoch in range(50):
        matches = (crops == everything(split, training=True, epoch=epoch).inputs.numpy()).all(
            (2, 3, 4)
        )
        assert matches.any(0).all()
        seen.extend(matches.argmax(0))
    assert chisquare(np.bincount(seen, minlength=len(choices))).pvalue > 0.001


@pytest.mark.parametrize("world_size", [2, 4])
def test_augmentation_is_the_same_after_a_resume_and_on_any_number_of_ranks(pets, world_size):
    split = load(pets, crop=2, flip=True).splits["train"]
    plan = Plan(7, training=True, shuffle=True, seed=3, epoch=1)
    whole = list(split.batches(plan))[1:]
    for rank in range(world_size):
        parts = split.batches(replace(plan, start=1, rank=rank, world_size=world_size))
        for batch, part in zip(whole, parts, strict=True):
            assert part.share == 0 or torch.equal(part.inputs, batch.inputs[rank::world_size])


def test_balanced_classes_weigh_the_same_in_training_only(pets):
    split = load(pets, class_weights="balanced").splits["train"]
    batch = everything(split, training=True)
    assert batch.targets.bincount(batch.weights).tolist() == pytest.approx([12, 12])
    assert everything(split).weights is None
    batch = everything(load(pets, class_weights=[1, 5]).splits["train"], training=True)
    assert batch.targets.bincount(batch.weights).tolist() == [16, 40]
    with pytest.raises(UserError, match=r"each of \['cat', 'dog'\]"):
        load(pets, class_weights=[1, 2, 3])


def test_a_linked_folder_is_read_unless_it_loops(pets, tmp_path):
    (pets / "dog").rename(tmp_path / "dogs")
    (pets / "dog").symlink_to(tmp_path / "dogs")
    assert load(pets).schema.labels == ("cat", "dog")
    (pets / "cat" / "all").symlink_to(pets)
    with pytest.raises(UserError, match=r"cat/all' leads to a folder that holds it"):
        load(pets)


@pytest.mark.filterwarnings("error")
def test_a_large_image_is_read_quietly_and_a_huge_one_is_refused(pets, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 40)
    assert load(pets).splits["train"].rows == 24
    save(noise(0, 9, 9), pets / "cat" / "huge.png")
    with pytest.raises(UserError, match=r"huge\.png.*exceeds limit"):
        load(pets)


def test_a_given_schema_keeps_its_size_and_scaling(pets):
    known = load(pets, size=4).schema
    assert load(pets, DataContext(known), split_seed=5).schema == known
    (pets / "dog").rename(pets / "fox")
    fresh = load(pets, DataContext(known, new_targets=True)).schema
    assert fresh == known.model_copy(update={"labels": ("cat", "fox")})
    with pytest.raises(UserError, match=r"data.size=\[4,4\]"):
        load(pets, DataContext(known), size=9)


def test_a_plugins_images_must_be_bytes_with_the_channels_first():
    class ChannelsLast(ImageDataSpec):
        def arrays(self):
            return {"x": np.zeros((20, 8, 8, 3), np.uint8), "y": np.arange(20) % 2}

    with pytest.raises(UserError, match=r"must be uint8 \[rows, 1 or 3, height, width\]"):
        ChannelsLast().load(DataContext())


def test_deep_grey_images_keep_their_transparency(tmp_path):
    clear = save(Image.new("I;16", (4, 4), 300), tmp_path / "a.png", transparency=300)
    assert read(clear, 1, 1) == [[WHITE]]


@pytest.fixture
def scans(tmp_path):
    """16-bit images that would all be black in 8 bits. Returns their folder and their pixels."""
    pixels = np.random.default_rng(0).integers(0, 41, (30, 1, 4, 4), np.uint16)
    pixels[15:] += 80
    for number, image in enumerate(pixels):
        name = f"{number // 15}/{number:02}.{'png' if number % 2 else 'tif'}"
        save(Image.fromarray(image[0]), tmp_path / "scans" / name)
    return tmp_path / "scans", pixels


@pytest.mark.parametrize("in_memory", [True, False])
def test_16_bit_images_keep_their_values(scans, in_memory):
    folder, pixels = scans
    data = load(folder, validation=0, test=0, in_memory=in_memory)
    assert np.array_equal(data.sample, pixels)
    expected = (pixels - pixels.mean()) / pixels.std()
    np.testing.assert_allclose(everything(data.splits["train"]).inputs, expected, atol=1e-5)
    assert [split.rows for split in load(folder).splits.values()] == [24, 3, 3]  # None is a copy.


def test_16_bit_images_give_one_answer_by_every_route(project, scans):
    folder, pixels = scans
    settings = {"data": "images", "data.path": folder, "trainer": "stacked", "optimizer.lr": 0.02}
    run = pipeline.train(settings | {"trainer.max_steps": 20, "exporter": []})
    export_run(RunFolder(run.path), ["exporter=[onnx]"])
    from_files = run.predict(folder)
    assert from_files["prediction"].tolist() == ["0"] * 15 + ["1"] * 15
    assert run.predict(pixels).equals(from_files.drop(columns="file"))
    session = onnxruntime.InferenceSession(next(run.path.rglob("model.onnx")))
    [exported] = session.run(["probabilities"], {"input": pixels.astype(np.float32)})
    np.testing.assert_allclose(exported, from_files.iloc[:, -2:], atol=1e-5)
    with pytest.raises(UserError, match="takes 16-bit grey images"):
        run.predict([save(noise(0), project / "photo.png")])


def test_a_pretrained_model_gets_16_bit_images_in_their_own_scale(scans):
    asked = ImagePreprocessing(4, (4, 4), Image.Resampling.BILINEAR, (127.5,) * 3, (127.5,) * 3)
    data = load(scans[0], DataContext(preprocessing=ModelPreprocessing(image=asked)))
    inputs = everything(data.splits["train"]).inputs
    assert inputs.shape == (24, 3, 4, 4)
    assert (inputs.mean(), inputs.std(correction=0)) == pytest.approx((0, 1), abs=1e-4)


def test_a_run_or_sweep_of_an_earlier_release_goes_on_in_8_bits(scans):
    begun = load(scans[0], DataContext(split_version=1))
    assert begun.schema.preprocessing == {"resize": "crop"}
    resumed = load(scans[0], DataContext(begun.schema, split_version=1))
    assert resumed.schema == begun.schema
    assert not resumed.sample.any()
    with pytest.raises(UserError, match="low part of its 16 bits"):  # A new run from its weights.
        load(scans[0], DataContext(begun.schema))


def colour_png(path, value):
    """Writes one pixel of 16-bit colour, which Pillow cannot."""
    parts = [
        b"IHDR" + struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(struct.pack(">B3H", 0, value, value, value)),
        b"IEND",
    ]
    chunks = [struct.pack(">I", len(p) - 4) + p + struct.pack(">I", zlib.crc32(p)) for p in parts]
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))


@pytest.mark.parametrize(
    "write", [colour_png, lambda path, value: Image.new("I;16", (1, 1), value).save(path)]
)
def test_an_8_bit_model_refuses_an_image_that_it_would_see_as_black(pets, write):
    write(pets / "cat/deep.png", 40_000)
    assert load(pets).schema.preprocessing["bits"] == 8
    write(pets / "cat/deep.png", 4095)
    with pytest.raises(UserError, match=r"deep\.png.*low part of its 16 bits"):
        load(pets)
