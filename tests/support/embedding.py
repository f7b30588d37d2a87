"""A made-up sentence model in the layout of Xenova/all-MiniLM-L6-v2."""

import json

import numpy as np
from onnx import TensorProto

from tests.support.graphs import Graph
from tests.support.other_models import saved

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "cat", "sat", "dog", "ran"]
VECTORS = np.random.default_rng(0).normal(size=(len(WORDS), 12)).astype("f4")


def save_tiny_embedder(folder):
    (folder / "onnx").mkdir(parents=True)
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "BertTokenizer"}))
    graph, tokens = Graph(1, dtype=np.float32), (TensorProto.INT64, "tokens")
    inputs = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), tokens)
    saved(folder / "onnx/model.onnx", graph.gives(graph.Gather(VECTORS, "input_ids")), **inputs)


def exact_embedding(text):
    total = sum(VECTORS[WORDS.index(word)].astype(float) for word in f"[CLS] {text} [SEP]".split())
    return total / np.linalg.norm(total)
