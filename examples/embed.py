"""Sentence embeddings with all-MiniLM-L6-v2. It needs the onnxruntime extra and transformers.

mpirun -np 2 mpiinfer examples/embed.py:Embed texts.jsonl --keep id -o embeddings.parquet
"""

import os
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer

MODEL = os.environ.get("EMBED_MODEL", "Xenova/all-MiniLM-L6-v2")  # a name, or a folder
WEIGHTS = "onnx/model.onnx"


class Embed:
    def __init__(self, device):
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        local = Path(MODEL, WEIGHTS)
        path = local if local.exists() else hf_hub_download(MODEL, WEIGHTS)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = int(os.environ["OMP_NUM_THREADS"])  # this rank's share
        gpus = [("CUDAExecutionProvider", {"device_id": device[5:]})] if device != "cpu" else []
        providers = [*gpus, "CPUExecutionProvider"]
        self.session = onnxruntime.InferenceSession(path, options, providers)

    def __call__(self, batch):
        texts = batch["text"].tolist()
        feed = self.tokenizer(texts, padding=True, truncation=True, max_length=256)
        feed = {name: np.array(values) for name, values in feed.items()}
        tokens = self.session.run(None, feed)[0]
        sums = np.einsum("rtv,rt->rv", tokens, feed["attention_mask"].astype("float32"))
        return {"embedding": sums / np.linalg.norm(sums, axis=1, keepdims=True)}
