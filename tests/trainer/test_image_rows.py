"""Rows with images as people have them, and images as cameras and scanners save them."""

import base64
import csv
import io
import json
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import datasets
import numpy as np
import pytest
import transformers
from PIL import Image

from tests.support.architectures import load
from tests.support.jobs import job, merged, write_rows
from tests.support.previews import generate
from tests.support.vision import assistant, noise, plain_answer, save_vision_model, user
from trainmaster.api.reasons import Failure
from trainmaster.cli.pictures import picture
from trainmaster_trainer.models.images import decoding
from trainmaster_trainer.tools.local_rows import rows_as_trained
from trainmaster_trainer.tools.preview import preview

pytestmark = pytest.mark.slow
PLAIN = {"prompt": "What is it?", "completion": "Noise."}


def saved(image, kind="PNG", **options):
    image.save(content := io.BytesIO(), kind, **options)
    return content.getvalue()


PNG = saved(noise(0))
BASE64 = base64.b64encode(PNG).decode()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_vision_model("llava", tmp_path_factory.mktemp("llava"))


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "data").mkdir()
    (folder / "a.png").write_bytes(PNG)
    return folder


@pytest.fixture
def spec(model, folder):
    def make(*rows, source=None, entry=None, **changes):
        source = source or write_rows(folder / "rows.jsonl", rows)
        return job(
            **merged(
                {"model": {"source": model}, "data": {"train": [{"source": str(source)} | (entry or {})]}}, changes
            )
        ).spec

    return make


def tokens_of(spec):
    with rows_as_trained(spec, {}) as (_, (loaded,), _):
        return [
            example.tokens.tolist()
            for index in range(len(loaded.dataset))
            for example in loaded.dataset.group(index, 0)
        ]


def chat(*parts):
    return {
        "messages": [
            {"role": "user", "content": [*parts, {"type": "text", "text": "What is it?"}]},
            assistant("Noise."),
        ]
    }


def test_all_the_ways_to_name_an_image_give_the_same_tokens(spec, folder):
    (expected,) = tokens_of(spec(chat({"type": "image"}) | {"images": ["a.png"]}))
    assert sum(token < 0 for token in expected) == 16
    turns = [{"from": "human", "value": "<image>\nWhat is it?"}, {"from": "gpt", "value": "Noise."}]
    for row in (
        PLAIN | {"image": "a.png"},
        PLAIN | {"Images": [" ./a.png"]},
        PLAIN | {"image": f"data:image/png;base64,{BASE64}"},
        PLAIN | {"image": {"path": str(folder / "a.png"), "bytes": None}},
        {"conversations": turns, "image": "a.png", "id": "7"},
        chat() | {"image": f"file://{folder}/a.png"},
        chat({"type": "image", "image": "a.png"}),
        chat({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{BASE64}", "detail": "low"}}),
        chat({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}}),
    ):
        assert tokens_of(spec(row)) == [expected], row
    assert tokens_of(spec(source=folder)) == [expected], "a folder with the rows and their images"
    assert tokens_of(spec(PLAIN | {"photo": "a.png"}, entry={"columns": {"image": "photo"}})) == [expected]

    datasets.Dataset.from_list([PLAIN | {"image": noise(0)}]).to_parquet(folder / "rows.parquet")
    with (folder / "rows.csv").open("w") as file:
        csv.writer(file).writerows(
            [["messages", "images"], [json.dumps(chat({"type": "image"})["messages"]), '["a.png"]']]
        )
    for name in ("rows.parquet", "rows.csv"):
        (found,) = tokens_of(spec(source=folder / name))
        assert np.array_equal(np.clip(found, -1, None), np.clip(expected, -1, None)), name


def test_rows_without_one_and_blocks_of_rows_keep_each_image_with_its_row(spec, folder):
    for number in range(70):
        noise(number).save(folder / f"{number}.png")
    rows = [PLAIN | {"image": f"{number % 70}.png" if number % 9 else None} for number in range(150)]
    with rows_as_trained(spec(*rows), {}) as (described, (loaded,), _):
        for number in range(150):
            found = [
                described.images.open(key)
                for key in described.images.keys_in(loaded.dataset.group(number, 0)[0].tokens)
            ]
            assert found == [noise(number % 70)] * bool(number % 9)


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"image": "none.png"}, "line 2: the image none.png is not at"),
        ({"image": "cut.png"}, "line 2: the image cut.png is broken"),
        ({"image": "rows.jsonl"}, "is no JPEG"),
        ({"image": "huge.png"}, "more than 134,217,728 pixels"),
        ({"image": "../outside.png"}, "lies outside"),
        ({"image": "link.png"}, "lies outside"),
        ({"image": "s3://other/a.png"}, "lies outside"),
        (
            {"image": "http://me:secret@127.0.0.1:1/a.png?secret"},
            r"image http://127.0.0.1:1/a.png is a URL.*fetchImageUrls",
        ),
        ({"image": "data:image/png;base64,A"}, "not whole base64"),
        ({"image": 7}, "must hold a path"),
        ({"images": ["a.png"] * 2, "prompt": "<image> and?"}, "a place for 1 images, and it lists 2"),
        ({"images": ["a.png"] * 300}, "more than 256 images"),
        ({"images": ["a.png"] * 40}, "the model takes 512"),
    ],
)
def test_a_bad_image_is_refused_with_its_row(spec, folder, row, words):
    (folder / "cut.png").write_bytes(PNG[:200])
    Image.new("1", (12_000, 12_000) if row.get("image") == "huge.png" else (1, 1)).save(folder / "huge.png")
    (folder / "link.png").symlink_to(shutil.copy(folder / "a.png", folder.parent / "outside.png"))
    with pytest.raises(Failure, match=words):
        tokens_of(spec(PLAIN | {"image": "a.png"}, PLAIN | row))


def test_a_url_is_fetched_only_if_the_spec_asks(spec, folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        found = tokens_of(
            spec(PLAIN | {"image": f"http://127.0.0.1:{server.server_port}/a.png"}, data={"fetchImageUrls": True})
        )
        server.shutdown()
    assert found == tokens_of(spec(PLAIN | {"image": "a.png"}))


def test_a_model_that_sees_no_images_refuses_them(spec, data):
    with pytest.raises(Failure, match="image would be left out"):
        tokens_of(spec(PLAIN | {"image": "a.png"}, model={"source": str(data / "llama")}))


def test_an_image_is_never_cut(spec):
    turns = [user(None, "One?"), assistant("Yes."), user(None, "Two?"), assistant("No.")]
    row = {"messages": turns, "images": ["a.png"] * 2}
    (whole,) = tokens_of(spec(row))
    (cut,) = tokens_of(spec(row, training={"sequenceLength": len(whole) - 25}, data={"overlong": "truncate"}))
    assert (sum(token < 0 for token in cut), cut) == (16, whole[: len(cut)])


def test_a_template_that_writes_no_stop_gets_the_tokenizers(spec):
    template = "{% for m in messages %}{{ m.role }}: {% for p in m.content %}{{ p.text or '<image>' }} {% endfor %}"
    template += "{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    (example,) = preview(spec(PLAIN | {"image": "a.png"}, data={"chatTemplate": template}), {}, 1)["examples"]
    assert example["text"] == "user: <image> What is it? assistant: Noise.<|endoftext|>"
    assert len(picture(example["images"][0]).splitlines()) == 16


UPRIGHT = Image.fromarray(np.kron(np.array([[0, 255, 102], [51, 204, 153]], np.uint8), np.ones((16, 16), np.uint8)))
TURNED = Image.Exif()
TURNED[0x0112] = 6
SEE_THROUGH = Image.merge(
    "LA", [UPRIGHT.point(lambda grey: grey % 255), UPRIGHT.point(lambda grey: 255 * (grey < 255))]
)
FILES = {
    "turned": saved(UPRIGHT.rotate(90, expand=True), "JPEG", exif=TURNED, quality=100),
    "alpha": saved(SEE_THROUGH.convert("RGBA")),
    "grey with alpha": saved(SEE_THROUGH),
    "palette": saved(UPRIGHT.convert("P"), "GIF"),
    "cmyk": saved(UPRIGHT.convert("CMYK"), "JPEG", quality=100),
    "16 bits": saved(Image.fromarray(np.asarray(UPRIGHT).astype(np.uint16) * 257)),
    "16 bits in a tiff": saved(Image.fromarray(np.asarray(UPRIGHT).astype(np.uint16) * 257), "TIFF"),
    "webp": saved(UPRIGHT, "WEBP", lossless=True),
}


@pytest.mark.parametrize("name", FILES)
def test_it_is_read_as_a_viewer_shows_it(name):
    np.testing.assert_allclose(
        np.asarray(decoding.decode(FILES[name]), int), np.asarray(UPRIGHT.convert("RGB"), int), atol=2
    )


def test_images_count_in_a_runs_identity_and_its_result_is_shown_and_talked_to(train, model, folder):
    rows = [{"source": write_rows(folder / "rows.jsonl", [PLAIN | {"image": "a.png"}])}]
    settings = {
        "model": {"source": model, "imageProcessor": {"image_mean": [0.1, 0.2, 0.3]}},
        "data": {"train": rows, "validation": rows, "allowOverlap": True},
        "evaluation": {"generate": {"maxNewTokens": 5}},
    }
    output = train("run", **settings).folder
    assert '<img src="data:image/jpeg;base64,' in (output / "report.html").read_text()
    exported = load(output / "model")
    processor = transformers.AutoProcessor.from_pretrained(output / "model")
    assert list(processor.image_processor.image_mean) == [0.1, 0.2, 0.3]
    expected = plain_answer(exported, processor, [user(None, "What is it?")], [noise(0)], 5)
    assert (
        generate(
            output, json.dumps({"prompt": "What is it?", "image": str(folder / "a.png")}), "--max-tokens=5"
        ).strip()
        == expected
    )

    noise(1).save(folder / "a.png")
    assert "the images of" in train("run", expect="OutputConflict", **settings).message
