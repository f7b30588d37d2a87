"""Turns a network into a larger one that gives its scores and then their Jacobian.

Forward mode carries each chosen input's direction to the outputs, and reverse mode each output's
back to the inputs. Directions run one after another, so that a tile stays in the first cache.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mpiinfer.errors import InputError, Refusal
from mpiinfer.model.activations import Array
from mpiinfer.model.derivatives import Chain, derivative, needs_its_input
from mpiinfer.model.network import MAX_WIDTH, Jacobian, Network, float_type, in_fp32, in_fp64
from mpiinfer.model.precision import finite_steps
from mpiinfer.model.steps import Dense, Pick, Step
from mpiinfer.model.tape import Direction, Tape
from mpiinfer.support.formatting import counted

MAX_STEPS, MAX_VALUES, MAX_MULTIPLY_ADDS = 2**13, 2**23, 2**30  # as in kernels/cpu/model_file.cpp
_VALUE_COST = 4  # of one output of any step, in multiply-adds
_FEWER = "pick fewer inputs with --wrt, or fewer outputs with --outputs"


def with_jacobian(
    network: Network, wrt: Sequence[int], name: str = "the model", is_forward: bool | None = None
) -> Network:
    """Its scores keep their bits. The mode is the cheaper one, unless it is given."""
    try:
        _require(network.outputs * (1 + len(wrt)), MAX_WIDTH, "values a row, with the scores")
        if is_forward is None:
            is_forward = _cost(network, wrt, True) <= _cost(network, wrt, False)
        return _Derivation(network).finish(tuple(wrt), is_forward)
    except Refusal as refusal:
        raise InputError(f"{name}: {refusal}") from None


def _require(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise Refusal(f"its Jacobian takes {count:,} {what}, past the limit of {limit:,}; {_FEWER}")


def _multiply_adds(steps: Sequence[Step]) -> int:
    return sum(step.weight.size for step in steps if isinstance(step, Dense))


def _cost(network: Network, wrt: Sequence[int], is_forward: bool) -> float:
    """From one direction that reaches all that any of them does, once the slopes are there."""
    trial = _Derivation(network)
    seed = _seed(network.inputs, wrt) if is_forward else np.ones(network.outputs)
    carry = trial.forward if is_forward else trial.backward
    try:
        carry(seed)
        known = len(trial.tape.steps)
        carry(seed)
    except Refusal:
        return np.inf
    steps = trial.tape.steps[known:]
    each = _multiply_adds(steps) + _VALUE_COST * sum(step.outputs for step in steps)
    return each * (len(wrt) if is_forward else network.outputs)


def _seed(width: int, places: Sequence[int]) -> Array:
    seed = np.zeros(width)
    seed[list(places)] = 1
    return seed


class _Derivation:
    def __init__(self, network: Network) -> None:
        self._network = network
        self.tape = tape = Tape(network.inputs, float(np.finfo(float_type(network.precision)).tiny))
        self._numbers = {0: 0}  # of the network's buffers on the tape
        # A float32 model's bits then do not depend on whether it went through an exported file.
        exact = in_fp64(network if network.is_float64 else replace(network, unrounded=()))
        for buffer, step in enumerate(exact.steps, 1):
            step = step.renumbered(self._numbers)
            if isinstance(step, Dense) and step.activation and needs_its_input(step.activation):
                sums = tape.append(replace(step, activation=None, parameters=(0.0, 0.0)))
                self._numbers[buffer] = tape.activate(sums, step.activation, *step.parameters)
            else:
                self._numbers[buffer] = tape.append(step)
        self._scores = len(tape.steps)
        self._chains: dict[tuple[int, int], list[Chain]] = {}

    def forward(self, seed: Array) -> Direction | None:
        """None stands for zeros."""
        found: dict[int, Direction] = {0: seed}
        for buffer, step in enumerate(self.tape.steps[: self._scores], 1):
            for place, source in enumerate(step.sources):
                for chain in self._derivative(buffer, place) if source in found else ():
                    self._carry(found, source, chain, buffer)
        return found.get(self._scores)

    def backward(self, seed: Array) -> Direction | None:
        found: dict[int, Direction] = {self._scores: seed}
        for buffer in range(self._scores, 0, -1):
            for place, source in enumerate(self.tape.steps[buffer - 1].sources):
                for chain in self._derivative(buffer, place) if buffer in found else ():
                    self._carry(found, buffer, [e.transposed for e in reversed(chain)], source)
        return found.get(0)

    def finish(self, wrt: tuple[int, ...], is_forward: bool) -> Network:
        network, tape = self._network, self.tape
        outputs, inputs = network.outputs, network.inputs
        parts = [self._scores]
        for place in wrt if is_forward else range(outputs):
            if is_forward:
                parts.append(self._as_buffer(self.forward(_seed(inputs, [place])), outputs))
            else:
                parts.append(self._as_buffer(self.backward(_seed(outputs, [place])), inputs))
            _require(len(tape.steps) + 1, MAX_STEPS, "steps or more")
        output, index = np.divmod(np.arange(outputs * len(wrt)), len(wrt))
        choices, columns = (index, output) if is_forward else (output, np.take(wrt, index))
        own = np.arange(outputs)
        tape.append(Pick(tuple(parts), np.append(0 * own, 1 + choices), np.append(own, columns)))
        _require(sum(tape.widths[1:]), MAX_VALUES, "values over all steps")
        _require(_multiply_adds(tape.steps), MAX_MULTIPLY_ADDS, "multiply-adds a row")
        sizes = f"{counted(outputs, 'output')} by {counted(len(wrt), 'input')}"
        mode = "forward" if is_forward else "reverse"
        larger = replace(
            network,
            steps=finite_steps(tape.steps),
            precision="fp64",
            unrounded=(),
            class_buffer=network.class_buffer and self._numbers[network.class_buffer],
            jacobian=Jacobian(self._scores, wrt, is_forward),
            notes=(*network.notes, f"with the Jacobian of {sizes}, in {mode} mode"),
        )
        return larger if network.precision == "fp64" else in_fp32(larger)

    def _derivative(self, buffer: int, place: int) -> list[Chain]:
        """The first direction that needs some slopes computes them."""
        if (buffer, place) not in self._chains:
            step = self.tape.steps[buffer - 1]
            self._chains[buffer, place] = derivative(self.tape, step, buffer, place)
        return self._chains[buffer, place]

    def _carry(self, found: dict[int, Direction], start: int, chain: Chain, end: int) -> None:
        direction = found[start]
        for linear in chain:
            direction = linear.apply(self.tape, direction)
            if not (isinstance(direction, int) or direction.any()):
                return
        found[end] = self.tape.add(found[end], direction) if end in found else direction

    def _as_buffer(self, direction: Direction | None, width: int) -> int:
        if isinstance(direction, int):
            return direction
        finite = self.tape.spread(self._scores, width)  # in any row that gets an answer
        return self.tape.scale(finite, 0, 0 if direction is None else direction)
