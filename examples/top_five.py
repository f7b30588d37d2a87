"""The five likeliest ImageNet classes of each photo, with ResNet-18 in PyTorch. It needs timm.

mpirun -np 2 mpiinfer examples/top_five.py:TopFive photos --row-per-file -o classes.csv
"""

import io
import os

import numpy as np
import timm
import torch
from PIL import Image, ImageOps

MODEL = os.environ.get("IMAGE_MODEL", "hf-hub:timm/resnet18.a1_in1k")  # or local-dir:FOLDER


class TopFive:
    def __init__(self, device):
        self.device = device
        self.model = timm.create_model(MODEL, pretrained=True).eval().to(device)
        self.prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(self.model))
        names = timm.data.ImageNetInfo().label_descriptions()
        self.names = np.array([name.partition(",")[0] for name in names], object)

    def decode(self, content):
        upright = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
        return self.prepare(upright.convert("RGB"))

    @torch.inference_mode()
    def __call__(self, batch):
        images = torch.stack([self.decode(each) for each in batch["bytes"]])
        scores, classes = self.model(images.to(self.device)).softmax(dim=1).topk(5)
        return {"class": self.names[classes.cpu().numpy()], "score": scores}
