"""What a careful user would write instead: a ReLU classifier, layer by layer, on the GPU.

Widths are padded to multiples of 8, without which cuBLAS leaves its fastest kernels unused.
"""

import contextlib

import numpy as np

from mpiinfer.model.network import dense_steps
from tests.support.backends import TYPES, pinned_copy

STREAMS = 3


def padding(width):
    return -width % 8


def padded(array):
    return np.pad(array, [(0, padding(size)) for size in array.shape])


class Peer:
    """A subclass gives one library's few operations."""

    def __init__(self, network, precision):
        self._precision, self._inputs, self._classes = precision, network.inputs, network.outputs
        self._layers = [
            (
                self.to_gpu(padded(step.weight), precision),
                self.to_gpu(padded(step.bias), precision),
                step.activation,
            )
            for step in dense_steps(network)
        ]

    def _classify(self, values):
        for layer in self._layers:
            values = self.dense(values, *layer)
        return values[:, : self._classes].argmax(1)

    def upload(self, rows):
        """Padded and rounded on the GPU, since the host would take seconds over it."""
        held = self.zeros((len(rows), self._inputs + padding(self._inputs)), self._precision)
        held[:, : self._inputs] = self.to_gpu(rows, "fp32")
        return held

    def resident(self, held, batch, count):
        """A function that computes `count` inferences, going round `held`, in whole batches."""
        starts = [at % len(held) for at in range(0, count, batch)]
        replay = self.graph(lambda: [self._classify(held[at : at + batch]) for at in starts])

        def run():
            batches = replay()
            self.synchronize()
            return lambda: np.concatenate([self.to_host(labels) for labels in batches])

        return run

    def streamed(self, rows, batch):
        """The same for each of the pinned fp32 `rows` once, with labels back on the host."""
        labels = self.pinned(np.zeros(len(rows), np.int64))
        lanes = [self._lane(batch) for _ in range(STREAMS)]
        self.synchronize()

        def run():
            for index, at in enumerate(range(0, len(rows), batch)):
                stream, arrived, replay = lanes[index % STREAMS]
                with self.using(stream):
                    self.send(arrived, rows[at : at + batch])
                    self.fetch(labels[at : at + batch], replay())
            self.synchronize()
            return lambda: np.asarray(labels)

        return run

    def _lane(self, batch):
        blank = np.zeros((batch, self._inputs), np.float32)
        arrived, held = self.to_gpu(blank, "fp32"), self.upload(blank)

        def classify():
            held[:, : self._inputs] = arrived
            return self._classify(held)

        return self.new_stream(), arrived, self.graph(classify)


class CuPy(Peer):
    name = "CuPy"

    def __init__(self, *arguments):
        import cupy

        self.xp = cupy
        super().__init__(*arguments)

    def to_gpu(self, array, precision):
        return self.xp.asarray(array.astype(TYPES[precision], copy=False))

    def zeros(self, shape, precision):
        return self.xp.zeros(shape, TYPES[precision])

    def dense(self, values, weight, bias, activation):
        values = values @ weight.T
        values += bias
        return self.xp.maximum(values, 0, out=values) if activation else values

    def graph(self, function):
        return function  # CuPy cannot capture cuBLAS

    def to_host(self, array):
        return array.get()

    def pinned(self, array):
        return pinned_copy(array)

    def new_stream(self):
        return self.xp.cuda.Stream(non_blocking=True)

    def using(self, stream):
        return stream

    def send(self, on_card, on_host):
        on_card.set(on_host)

    def fetch(self, on_host, on_card):
        on_card.get(out=on_host, blocking=False)

    def synchronize(self):
        self.xp.cuda.runtime.deviceSynchronize()


class NumPy(CuPy):
    """For a rehearsal with no GPU."""

    name, xp, __init__ = "NumPy", np, Peer.__init__
    to_host = staticmethod(np.asarray)
    send = fetch = staticmethod(np.copyto)
    new_stream = contextlib.nullcontext

    def synchronize(self):
        pass


class PyTorch(Peer):
    name = "PyTorch, CUDA graphs"

    def __init__(self, *arguments):
        import torch

        self.torch = torch
        super().__init__(*arguments)

    def to_gpu(self, array, precision):
        return self.torch.from_numpy(array).cuda().to(self._type(precision))

    def zeros(self, shape, precision):
        return self.torch.zeros(shape, dtype=self._type(precision), device="cuda")

    def _type(self, precision):
        return getattr(self.torch, np.dtype(TYPES[precision]).name)

    def dense(self, values, weight, bias, activation):
        fused = self.torch._addmm_activation if activation else self.torch.addmm  # with ReLU
        return fused(bias, values, weight.T)

    def graph(self, function):
        function()  # cuBLAS must have started before a capture
        self.synchronize()
        graph = self.torch.cuda.CUDAGraph()
        # A stream of its own gives a graph a cuBLAS workspace of its own.
        with self.torch.cuda.graph(graph, stream=self.new_stream()):
            results = function()

        def replay(_keeps_its_inputs_alive=function):
            graph.replay()
            return results

        return replay

    def to_host(self, array):
        return array.cpu().numpy()

    def pinned(self, array):
        return self.torch.from_numpy(array).pin_memory()

    def new_stream(self):
        return self.torch.cuda.Stream()

    def using(self, stream):
        return self.torch.cuda.stream(stream)

    def send(self, on_card, on_host):
        on_card.copy_(self.torch.from_numpy(on_host), non_blocking=True)

    def fetch(self, on_host, on_card):
        on_host.copy_(on_card, non_blocking=True)

    def synchronize(self):
        self.torch.cuda.synchronize()
