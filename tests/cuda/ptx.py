"""Executes the PTX that NVRTC makes of a kernel, so that its inline assembly runs with no GPU.

A block's threads advance together, as NumPy arrays. Those at the lowest address go first, so that
threads that have parted meet again. Races are left to the shim. Only the instructions that the
tests' kernels need are here, and any other raises KeyError.
"""

import itertools
import operator
import re
from typing import NamedTuple

import ml_dtypes
import numpy as np

_TYPES = {"pred": np.dtype("?"), "f32": np.dtype("f4"), "f64": np.dtype("f8")} | {
    f"{letter}{8 * size}": np.dtype(f"{code}{size}")
    for letter, code in zip("sub", "iuu", strict=True)
    for size in (2, 4, 8)
}
_HALVES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16}
_UNDEFINED = 0xFF  # as bytes of a float, NaN


def _each(function):
    return lambda x: np.array([function(int(value)) for value in x], x.dtype)


def _insert_bits(field, word, place, length):
    ones = (1 << int(length[0])) - 1 << int(place[0])
    mask = word.dtype.type(ones & np.iinfo(word.dtype).max)
    return word & ~mask | field << place & mask


_ARITHMETIC = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor")},
    **{"and": operator.and_, "or": operator.or_, "not": operator.invert},
    **{"shl": operator.lshift, "shr": operator.rshift, "rem": np.fmod, "bfi": _insert_bits},
    **{"min": np.fmin, "max": np.fmax, "ex2": np.exp2, "rcp": np.reciprocal, "tanh": np.tanh},
    **dict.fromkeys(("mov", "cvta"), np.copy),
    "mad": lambda a, b, c: a * b + c,
    "fma": lambda a, b, c: (a.astype(float) * b + c).astype(a.dtype),
    "copysign": lambda sign, size: np.copysign(size, sign),
    "brev": _each(lambda word: int(format(word, "032b")[::-1], 2)),
    "bfind": _each(lambda word: format(word, "032b").find("1") % 2**32),  # its .shiftamt form
}
_TESTS = {
    **{name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")},
    "ne": lambda a, b: (a < b) | (a > b),
    "neu": operator.ne,
    "leu": lambda a, b: ~(a > b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: ~np.isnan(a) & ~np.isnan(b),
}


class Instruction(NamedTuple):
    guard: str | None
    name: str
    operands: list  # each a word, or a list of words if it was in braces


def parse(ptx, kernel):
    """The parameters' names, the instructions, and the labels' addresses."""
    head, body = ptx.split(f".entry {kernel}(")[1].split("\n}\n")[0].split("{", 1)
    code, labels = [], {}
    for label, statement in re.findall(r"(\$\w+):|([@.\w][^;]*);", re.sub("//.*", "", body)):
        if label:
            labels[label] = len(code)
        elif not statement.startswith("."):
            words = re.findall(r"\{[^}]*\}|[^\s,\[\]]+", statement)
            guard = words.pop(0)[1:] if statement.startswith("@") else None
            operands = [re.findall(r"[^\s,{}]+", w) if w[0] == "{" else w for w in words[1:]]
            code.append(Instruction(guard, words[0], operands))
    return re.findall(rf"{kernel}_param_\d+", head), code, labels


class Memory:
    def __init__(self, arrays):
        """`arrays` are by address. Any access that is not inside one of them fails."""
        self._bytes = {start: array.reshape(-1).view("u1") for start, array in arrays.items()}

    def _find(self, addresses, size):
        assert not (addresses % size).any(), "a misaligned access"
        for start, data in self._bytes.items():
            if start <= addresses.min() and addresses.max() + size <= start + len(data):
                return data, (addresses - start)[:, None] + np.arange(size)
        raise AssertionError(f"an access out of bounds, at {addresses.min():#x}")

    def read(self, addresses, size):
        data, places = self._find(addresses, size)
        return data[places]

    def write(self, addresses, values):
        data, places = self._find(addresses, values[0].nbytes)
        data[places] = values.view("u1").reshape(places.shape)


class Block:
    """A method named after an instruction executes it for the `active` threads."""

    def __init__(self, threads, shared_bytes, device_memory, constants, on_load=None):
        shared = Memory({0: np.full(shared_bytes, _UNDEFINED, "u1")})
        self._spaces, self._threads = {"global": device_memory, "shared": shared}, threads
        self._registers = {name: self._filled(value) for name, value in constants.items()}
        self._registers["%tid.x"] = np.arange(threads, dtype="u8")
        self._on_load = on_load
        self._copies = []  # under way: their threads, targets and bytes

    def _filled(self, value):
        return np.full(self._threads, int(value) % 2**64, "u8")

    def _get(self, word, kind):
        if word not in self._registers:
            if word.startswith(("%", "__local_depot")):  # never written, or never used
                self._registers[word] = self._filled(-1)
            else:
                number = int(word.rstrip("U").replace("0f", "0x", word.startswith("0f")), 0)
                self._registers[word] = self._filled(number)
        bits = self._registers[word][self.active]
        return bits & 1 == 1 if kind == "?" else bits.astype(f"u{kind.itemsize}").view(kind)

    def _set(self, word, values):
        register = self._registers.setdefault(word, self._filled(-1))
        register[self.active] = np.ascontiguousarray(values).view(f"u{values.itemsize}")

    def _address(self, word, space):
        base, _, offset = word.partition("+")
        return self._get(base, _TYPES["s32" if space == "shared" else "s64"]) + int(offset or 0)

    def run(self, code, labels, executed):
        counters = np.zeros(self._threads, int)
        while counters.min() < len(code):
            address, self.active = self._next(code, counters)
            guard, name, operands = code[address]
            counters[self.active] += 1
            if guard:
                self.active = self.active[
                    self._get(guard.lstrip("!"), _TYPES["pred"]) != ("!" in guard)
                ]
            operation, *options = name.split(".")
            if operation in ("bra", "ret"):
                counters[self.active] = labels[operands[0]] if operands else len(code)
            elif operation != "bar" and len(self.active):
                executed.add(name)
                if hasattr(self, operation):
                    getattr(self, operation)(options, *operands)
                else:
                    self._calculate(operation, options, *operands)
        assert not self._copies, "the block ended with copies under way"

    def _next(self, code, counters):
        """An instruction, and the threads that may execute it now."""
        for address in np.unique(counters[counters < len(code)]):
            name, here = code[address].name, counters == address
            if ".sync" in name:  # it waits for the whole block, or for whole warps
                size = self._threads if name == "bar.sync" else 32
                here = here.reshape(-1, size).all(axis=1).repeat(size)
            if here.any():
                return address, np.flatnonzero(here)
        raise AssertionError("threads wait for each other at different places")

    def _calculate(self, operation, options, target, *sources):
        if options == ["rn", "f16x2"]:
            pairs = (self._get(word, _TYPES["u32"]).view("f2") for word in sources)
            return self._set(target, _ARITHMETIC[operation](*pairs).view("u4"))
        kind = _TYPES[options[-1]]
        values = [self._get(word, kind) for word in sources]
        if "wide" in options or "hi" in options:
            wide = np.dtype(f"{kind.kind}{2 * kind.itemsize}")
            values = [values[0].astype(wide), values[1], *(self._get(w, wide) for w in sources[2:])]
        if "ftz" in options:
            values = [value * (np.abs(value) >= np.finfo("f4").tiny) for value in values]
        result = _ARITHMETIC[operation](*values)
        self._set(target, (result >> 8 * kind.itemsize).astype(kind) if "hi" in options else result)

    def setp(self, options, target, *sources):
        self._set(target, _TESTS[options[0]](*(self._get(w, _TYPES[options[-1]]) for w in sources)))

    def selp(self, options, target, yes, no, condition):
        choices = (self._get(word, _TYPES[options[-1]]) for word in (yes, no))
        self._set(target, np.where(self._get(condition, _TYPES["pred"]), *choices))

    def cvt(self, options, target, *sources):
        *how, to, kind = options
        if kind == "f16":
            assert options == ["f32", "f16"]
            return self._set(target, self._get(sources[0], np.dtype("f2")).astype("f4"))
        values = [self._get(word, _TYPES[kind]) for word in sources]
        if not to.endswith("x2"):
            assert set(how) <= {"rzi", "rn", "ftz"}  # as NumPy rounds, but for subnormals
            return self._set(target, values[0].astype(_TYPES[to]))
        assert how[0] == "rn"
        upper, lower = (np.maximum(value, 0) if "relu" in how else value for value in values)
        self._set(target, np.c_[lower, upper].astype(_HALVES[to[:-2]]).view("u4")[:, 0])

    def ld(self, options, targets, place):
        space, kind = options[0], _TYPES[options[-1]]
        if space == "param":
            return self._set(targets, self._get(place, kind))
        targets = np.atleast_1d(targets).tolist()
        addresses = self._address(place, space)
        if self._on_load and space == "global":
            self._on_load(self.active, addresses)
        data = self._spaces[space].read(addresses, len(targets) * kind.itemsize)
        for target, values in zip(targets, data.view(kind).T, strict=True):
            self._set(target, values)

    def st(self, options, place, sources):
        space, kind = options[0], _TYPES[options[-1]]
        values = np.column_stack([self._get(w, kind) for w in np.atleast_1d(sources).tolist()])
        self._spaces[space].write(self._address(place, space), values)

    def atom(self, options, _old, place, term):
        assert options == ["global", "add", "u64"]
        memory, terms = self._spaces["global"], self._get(term, _TYPES["u64"])
        for address, value in zip(self._address(place, "global")[:, None], terms, strict=True):
            memory.write(address, memory.read(address, 8).view("u8") + value)

    def cp(self, options, to=None, source=None, size=None):
        """A copy lands when its own thread waits for it. Until then its target is undefined."""
        shared = self._spaces["shared"]
        if options == ["async", "wait_all"]:
            copies, self._copies = self._copies, []
            for threads, targets, data in copies:
                lands = np.isin(threads, self.active)
                if lands.any():
                    shared.write(targets[lands], data[lands])
                if not lands.all():
                    self._copies.append((threads[~lands], targets[~lands], data[~lands]))
            return
        assert options[2:] == ["shared", "global"]
        data = self._spaces["global"].read(self._address(source, "global"), int(size))
        shared.write(self._address(to, "shared"), np.full_like(data, _UNDEFINED))
        self._copies.append((self.active, self._address(to, "shared"), data))

    def shfl(self, options, targets, source, choice, segments, _members):
        values, choice, segments = (self._get(w, _TYPES["s32"]) for w in (source, choice, segments))
        own, fixed = np.arange(len(values)), segments >> 8 | ~31  # the bits that stay one's own
        chosen = {"bfly": own ^ choice, "idx": own & fixed | choice & ~fixed}[options[1]]
        self._set(targets.split("|")[0], values[chosen])

    def vote(self, options, target, condition, *_members):
        assert options[1] == "ballot"
        ballots = np.packbits(self._get(condition, _TYPES["pred"]), bitorder="little").view("u4")
        self._set(target, ballots.repeat(32))

    def mma(self, options, targets, a, b, c):
        """Each register of A or B, and each pair of C, is an 8 x 8 block in row order."""
        assert options[3:6] == ["row", "col", "f32"]

        def blocks(words):
            pairs = (self._get(word, _TYPES["u32"]).view(_HALVES[options[6]]) for word in words)
            return [pair.astype(float).reshape(-1, 8, 8) for pair in pairs]

        left = np.block([blocks(a[0::2]), blocks(a[1::2])])
        products = left @ np.block([blocks(b)]).transpose(0, 2, 1)
        by_register = products.reshape(-1, 2, 32, 2).transpose(1, 3, 0, 2).reshape(4, -1)
        sums = [term + self._get(w, _TYPES["f32"]) for term, w in zip(by_register, c, strict=True)]
        for target, values in zip(targets, sums, strict=True):
            self._set(target, values.astype("f4"))


def launch(ptx, kernel, grid, threads, shared_bytes, arguments, blocks=None, on_load=None):
    """Returns the names of the instructions that ran. Arrays are updated in place.

    For work that is too large to do whole, `blocks` names some of the grid's, and an argument may
    be parts of an array, by the index of their first row. `on_load` gets the threads and the
    addresses of each load from global memory. Argument n, counting from 1, lies at n << 48.
    """
    parameters, code, labels = parse(ptx, kernel)
    arrays, constants = {}, {"%nctaid.x": grid[0], "shared_floats": 0}
    for number, (name, argument) in enumerate(zip(parameters, arguments, strict=True), 1):
        if isinstance(argument, np.generic):
            constants[name] = argument
            continue
        constants[name] = start = number << 48
        for row, part in (argument if isinstance(argument, dict) else {0: argument}).items():
            arrays[start + row * part[:1].nbytes] = part
    constants["%nctaid.y"], executed = (*grid, 1)[1], set()
    with np.errstate(all="ignore"):
        for x, y in itertools.product(blocks or range(grid[0]), range(constants["%nctaid.y"])):
            own = constants | {"%ctaid.x": x, "%ctaid.y": y}
            block = Block(threads, shared_bytes, Memory(arrays), own, on_load)
            block.run(code, labels, executed)
    return executed
