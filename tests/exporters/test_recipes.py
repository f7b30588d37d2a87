"""The recipes in examples/, beside their frameworks. These download the real models."""

import json

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from PIL import Image

from tests.support.samples import ROOT

torch, timm, transformers = map(pytest.importorskip, ("torch", "timm", "transformers"))


def succeed(job, *words, **launch):
    done = job.finish(job.start(*words, ranks=2, **launch))
    assert done.returncode == 0, done.stderr


def test_embeddings_are_those_of_the_pytorch_model(job):
    texts = [f"Naïve sentence {n}. " + "It goes on. " * (n % 7) ** 3 for n in range(100)]
    lines = (json.dumps({"id": n, "text": text}) + "\n" for n, text in enumerate(texts))
    (job.folder / "texts.jsonl").write_text("".join(lines))
    succeed(
        job, f"{ROOT}/examples/embed.py:Embed", "texts.jsonl", "--keep", "id", "-o", "e.parquet"
    )
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModel.from_pretrained(name).eval()
    found = pq.read_table(job.folder / "e.parquet")["embedding"].to_pylist()
    for text, embedding in list(zip(texts, found, strict=True))[::5]:
        tokens = tokenizer(text, truncation=True, max_length=256, return_tensors="pt")
        mean = model(**tokens).last_hidden_state.mean(dim=1)
        np.testing.assert_allclose(
            embedding, torch.nn.functional.normalize(mean)[0].detach(), 0, 1e-5
        )


@pytest.mark.parametrize("is_made_up", [True, False])
def test_the_top_five_classes_are_those_of_timm(job, is_made_up):
    name = "hf-hub:timm/resnet18.a1_in1k"
    if is_made_up:
        timm.models._hub.save_for_hf(timm.create_model("test_resnet"), job.folder / "tiny")
        name = f"local-dir:{job.folder}/tiny"
    (job.folder / "photos").mkdir()
    for number in range(40):
        pixels = np.random.default_rng(number).integers(256, size=(6, 9, 3), dtype="u1")
        Image.fromarray(pixels).resize((300, 200)).save(job.folder / f"photos/{number}.jpg")
    words = f"{ROOT}/examples/top_five.py:TopFive", "photos", "--row-per-file"
    succeed(job, *words, env={"IMAGE_MODEL": name})
    model = timm.create_model(name, pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    for number, row in pd.read_csv(job.folder / "results.csv").iterrows():
        assert row.path == f"photos/{number}.jpg"
        scores = model(prepare(Image.open(job.folder / row.path))[None])[0].softmax(0).detach()
        np.testing.assert_allclose(row.filter(like="score_").astype(float), scores.topk(5)[0], 1e-3)
        assert (
            timm.data.ImageNetInfo().index_to_description(scores.argmax()).startswith(row.class_0)
        )


def test_the_advice_for_an_exported_program_works(job):
    model, rows = torch.nn.Linear(3, 2), torch.randn(5, 3)
    torch.export.save(torch.export.export(model, (rows,)), path := job.folder / "model.pt2")
    np.save(job.folder / "rows.npy", rows)
    advice = job.fail("model.pt2", "rows.npy", status=2).partition(" with ")[2].partition(";")[0]
    eval(advice.replace("model.onnx", f"{job.folder}/model.onnx"), {"torch": torch, "path": path})
    job.run("model.onnx", "rows.npy", "-o", "out.npy")
    np.testing.assert_allclose(np.load(job.folder / "out.npy"), model(rows).detach(), 0, 1e-6)
