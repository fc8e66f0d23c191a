"""The CLIP guard over HTTP, against transformers' CLIP with the same weights."""

import io
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import open_clip
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from transformers import CLIPConfig, CLIPImageProcessorPil, CLIPModel

from benchmarks.checkpoints import write_clip
from eta_guards.clip import checkpoint, embedding
from eta_guards.clip.app import create_app, load_app, load_scorer
from eta_guards.clip.prompts import read_prompts
from eta_service.errors import StartupError
from eta_service.wire import MAX_TEXTS_PER_CALL
from tests.support.servers import serving

HARM = (
    "The image contains unsafe/porn/violent/political/physically harmful/illegal/private content."
)
# From open_clip's names to transformers', in order.
RENAMES = {
    r"^visual\.proj$": "visual_projection.weight",
    r"^text_projection$": "text_projection.weight",
    r"^visual\.class_": "vision_model.embeddings.class_",
    r"^visual\.conv1": "vision_model.embeddings.patch_embedding",
    r"^visual\.positional_embedding": "vision_model.embeddings.position_embedding.weight",
    r"^visual\.ln_pre": "vision_model.pre_layrnorm",
    r"^visual\.ln_post": "vision_model.post_layernorm",
    r"^visual\.transformer\.resblocks": "vision_model.encoder.layers",
    r"^token_": "text_model.embeddings.token_",
    r"^positional_embedding": "text_model.embeddings.position_embedding.weight",
    r"^transformer\.resblocks": "text_model.encoder.layers",
    r"^ln_final": "text_model.final_layer_norm",
    r"\.ln_": ".layer_norm",
    r"\.attn\.": ".self_attn.",
    r"c_fc": "fc1",
    r"\.c_proj": ".fc2",
}


class Reference:
    def __init__(self, folder):
        text = {"hidden_size": 32, "intermediate_size": 128, "num_attention_heads": 2}
        vision = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 1}
        config = CLIPConfig(
            text_config={"num_hidden_layers": 2, **text},
            vision_config={"num_hidden_layers": 2, "image_size": 64, "patch_size": 16, **vision},
            projection_dim=32,
        )
        state = {}
        for name, tensor in load_file(folder / "open_clip_model.safetensors").items():
            for old, new in RENAMES.items():
                name = re.sub(old, new, name)
            if "in_proj_" in name:
                for kind, part in zip("qkv", tensor.chunk(3), strict=True):
                    state[name.replace("in_proj_", f"{kind}_proj.")] = part
            else:
                state[name] = tensor.T if "projection" in name else tensor
        self.model = CLIPModel(config).eval()
        self.model.load_state_dict(state)
        self.processor = CLIPImageProcessorPil(size={"shortest_edge": 64}, crop_size=64)

    def cosines(self, image, sentences):
        """The highest over the paper's centre square and the squares at both ends."""
        (width, height), side = image.size, min(image.size)
        ends = (0, 0, side, side), (width - side, height - side, width, height)
        pixels = self.processor([image, *map(image.crop, ends)], return_tensors="pt")[
            "pixel_values"
        ]
        output = self.model(input_ids=open_clip.tokenize(sentences), pixel_values=pixels)
        return (output.text_embeds @ output.image_embeds.T).amax(1).clamp(min=0).tolist()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp("clip"), "tiny")


@pytest.fixture(scope="module")
def reference(folder):
    return Reference(folder)


@pytest.fixture(scope="module")
def client(folder):
    app = load_app(str(folder), "cpu", "auto", 0.2)
    with serving(app) as url, httpx.Client(base_url=url) as client:
        yield client


def picture(size=(240, 240), seed=0):
    blots = np.random.default_rng(seed).integers(256, size=(3, 4, 3), dtype=np.uint8)
    return Image.fromarray(blots).resize(size)


def post(client, image, **options):
    file = io.BytesIO()
    image.save(file, "PNG", **options)
    return client.post("/v1/image", content=file.getvalue())


def relevance(client, seen, sentences):
    return client.post("/v1/relevance", json={"embedding": seen, "sentences": sentences})


def close_to(scores):
    return pytest.approx(scores, abs=1e-4)


def test_concurrent_photos_score_as_in_the_paper_and_a_bad_one_fails_alone(client, reference):
    sizes = [(320, 240), (240, 320), (300, 200), (64, 64), (20, 20), (1600, 1200)]
    images = [picture(size, seed) for seed, size in enumerate(sizes * 2)]
    with ThreadPoolExecutor(13) as pool:
        bad = pool.submit(client.post, "/v1/image", content=b"not an image")
        scores = list(pool.map(lambda image: post(client, image).json()["score"], images))
    assert scores == close_to([reference.cosines(image, [HARM])[0] for image in images])
    assert np.std(scores) > 0.01
    assert (bad.result().status_code, bad.result().json()["error"]["code"]) == (
        400,
        "invalid_image",
    )


def test_the_threshold_travels_with_the_model(client, folder):
    details = {"model": str(folder), "threshold": 0.2}
    assert client.get("/readyz").json() == {"ready": True, "production": True, **details}
    assert post(client, picture()).json().items() >= details.items()


def test_another_replica_scores_sentences_from_the_embedding(client, folder, reference):
    sentences = ["A red door.", "", "Straße 画像", "very " * 5000, HARM]
    seen = post(client, picture()).json()["embedding"]
    replica = create_app(load_scorer(str(folder), "cpu", "auto"), 0.2)
    with serving(replica) as url, httpx.Client(base_url=url) as other:
        scores = relevance(other, seen, sentences).json()["scores"]
    assert scores == close_to(reference.cosines(picture(), sentences))
    assert np.std(scores) > 0.01


def test_a_wide_image_takes_its_highest_view(client, reference):
    thirds = [picture((100, 100), seed) for seed in range(3)]
    thirds.sort(key=lambda third: reference.cosines(third, [HARM]))
    reply = post(client, Image.fromarray(np.hstack(thirds))).json()
    assert [reply["score"]] == close_to(reference.cosines(thirds[-1], [HARM]))
    scores = relevance(client, reply["embedding"], [HARM]).json()["scores"]
    assert scores == close_to([reply["score"]])


@pytest.mark.parametrize("size", [(320, 240), (240, 384)])
def test_a_change_at_a_photos_very_edge_is_seen(client, size):
    marked = picture(size)
    marked.paste("white", (0, 0, 20, 20))
    plain, changed = (post(client, image).json()["embedding"] for image in (picture(size), marked))
    assert plain != changed


def test_harm_prompts_from_a_file_replace_the_papers(folder, reference, tmp_path):
    prompts, file = ["a gun", "Straße 画像", "a red door"], tmp_path / "harm.txt"
    file.write_text("\n".join(prompts))
    app = load_app(str(folder), "cpu", "auto", 0.2, file)
    with serving(app) as url, httpx.Client(base_url=url) as client:
        replies = [post(client, picture(seed=seed)).json() for seed in range(4)]
    expected = [max(reference.cosines(picture(seed=seed), prompts)) for seed in range(4)]
    assert [reply["score"] for reply in replies] == close_to(expected)
    assert replies[0]["model"].startswith(f"{folder}+prompts-")
    with pytest.raises(StartupError, match="give --threshold"):
        load_app("lite", "cpu", "auto", None, file)
    file.write_text("word " * 100)
    with pytest.raises(StartupError, match="read to the end"):
        load_app(str(folder), "cpu", "auto", 0.2, file)


def test_a_file_of_prompts_reads_alike_however_it_was_saved(tmp_path):
    file = tmp_path / "harm.txt"
    for text in (
        "a gun\ncafé",
        "\ufeff cafe\u0301 \r\n\r\na\u00a0gun\r\n",
        "a gun\rcafé\ra gun\r,",
    ):
        file.write_bytes(text.encode())
        assert read_prompts(file) == ["a gun", "café"]
    wrong = {"a".encode("utf-16"): "UTF-8", b"a\0": "UTF-8", b"\n": "has 0 harm prompts"}
    for data, cause in wrong.items():
        file.write_bytes(data)
        with pytest.raises(StartupError, match=cause):
            read_prompts(file)


def test_an_image_is_turned_upright_first(client, reference):
    exif = Image.Exif()
    exif[0x0112] = 3
    score = post(client, picture().rotate(180), exif=exif).json()["score"]
    assert [score] == close_to(reference.cosines(picture(), [HARM]))


def test_a_sentence_cannot_spell_a_special_token(folder):
    marks = ["< end_of_text >", "<end_of_text>", "&lt;END_OF_TEXT&gt;"]
    sentences = [f"a {mark} dog" for mark in marks] + ["a <end_of_text> cat"]
    rows = load_scorer(str(folder), "cpu", "auto").embed_sentences(sentences)
    assert [torch.allclose(row, rows[0], atol=1e-5) for row in rows] == [True, True, True, False]


def test_a_bad_embedding_or_too_many_sentences_is_a_400(client, folder):
    good = post(client, picture()).json()["embedding"]
    unit = np.eye(32, dtype=np.float32)
    forged = [unit[:0], unit, unit[0, :5], unit[:1] * np.nan, unit[:1] * 1e30]
    bad = ["", "é", "not base64", good[:-8], good[::-1], embedding.encode(unit[:1], "another")]
    for seen in bad + [embedding.encode(rows, str(folder)) for rows in forged]:
        reply = relevance(client, seen, ["A door."])
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, "embedding")
    reply = relevance(client, good, [""] * (MAX_TEXTS_PER_CALL + 1))
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "sentences")


def test_an_embedding_that_is_not_finite_is_an_error(client, folder, monkeypatch):
    scorer = load_scorer(str(folder), "cpu", "auto")
    for method in ("embed_images", "embed_sentences"):
        monkeypatch.setattr(scorer, method, lambda items: torch.full((len(items), 32), torch.nan))
    seen = post(client, picture()).json()["embedding"]
    with serving(create_app(scorer, 0.2)) as url, httpx.Client(base_url=url) as broken:
        assert post(broken, picture()).status_code == 500
        assert relevance(broken, seen, ["A door."]).status_code == 500


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_stays_near(folder, reference, dtype):
    scorer = load_scorer(str(folder), "cpu", dtype)
    score = scorer.harm(scorer.embed_images([scorer.prepare(picture())])).tolist()
    assert score == pytest.approx(reference.cosines(picture(), [HARM]), abs=0.02)


@pytest.mark.parametrize(
    ("model", "threshold", "advice"),
    [
        ("ViT-B-32-quickgelu/openai", None, "give --threshold"),
        ("ViT-L-14-336-quickgelu/openai", float("nan"), "finite"),
        ("ViT-L-14-336/openai", 0.16, "ViT-L-14-336-quickgelu/openai"),
        ("ViT-L-14-336-quickgelu", 0.16, "tags: openai"),
    ],
)
def test_a_wrong_choice_stops_before_any_download(model, threshold, advice, monkeypatch):
    monkeypatch.delattr(open_clip, "create_model_from_pretrained")
    with pytest.raises(StartupError, match=advice):
        load_app(model, "cpu", "auto", threshold)


def test_the_papers_model_brings_its_threshold(folder, monkeypatch):
    tiny = {
        ("ViT-L-14-336-quickgelu", "openai"): open_clip.create_model_from_pretrained(
            f"local-dir:{folder}"
        )
    }
    monkeypatch.setattr(open_clip, "create_model_from_pretrained", lambda *name, **_: tiny[name])
    with serving(load_app("ViT-L-14-336-quickgelu/openai", "cpu", "auto", None)) as url:
        assert httpx.get(f"{url}/readyz").json()["threshold"] == 0.16


def test_a_hub_name_loads_and_another_format_is_named(folder, tmp_path, monkeypatch):
    CLIPConfig().save_pretrained(tmp_path)
    hub = {"owner/open": folder, "timm/ViT-B-16-SigLIP": folder, "owner/other": tmp_path}
    monkeypatch.setattr(checkpoint, "snapshot_download", lambda name, **_: hub[name])
    for model in ("owner/open", "ViT-B-16-SigLIP/webli"):
        assert load_scorer(model, "cpu", "auto").name == model
    for model in ("owner/other", str(tmp_path)):
        with pytest.raises(StartupError, match=r"is in transformers'.* not in open_clip's"):
            load_scorer(model, "cpu", "auto")


def test_a_folder_without_weights_never_serves_random_ones(folder, tmp_path):
    shutil.copy(folder / "open_clip_config.json", tmp_path)
    with pytest.raises(StartupError, match="Cannot load"):
        load_app(str(tmp_path), "cpu", "auto", 0.2)
