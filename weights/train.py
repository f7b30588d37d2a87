"""Train the bundled letter model and render its 52 inputs. README.md here has the method."""

import argparse
import itertools
import string
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

Floats = NDArray[np.float32]
Layers = list[tuple[Floats, Floats]]
Samples = tuple[Floats, NDArray[np.int64]]

SEED = 52
WIDTHS = (225, 98, 65, 50, 30, 25, 40, 52)
LETTERS = [case for upper in string.ascii_uppercase for case in (upper, upper.lower())]
SIDE = 15
OVERSAMPLING = 4
EPOCHS = 30
BATCH = 256

TRAINING_FONTS = (
    *("DejaVuSans", "DejaVuSans-Bold", "DejaVuSansMono", "DejaVuSerif", "DejaVuSerif-Bold"),
    *("LiberationSans-Regular", "LiberationSans-Bold", "LiberationSerif-Regular"),
    *("LiberationSerif-Bold", "LiberationMono-Regular", "LiberationMono-Bold"),
    *("Lato-Regular", "Lato-Bold", "OpenSans-Regular", "OpenSans-Semibold"),
    *("Carlito-Regular", "Carlito-Bold", "FiraCode-Regular"),
)
UNSEEN_FONTS = ("Caladea-Regular", "Go-Regular", "Go-Mono", "Roboto-Regular")
INPUT_FONT = UNSEEN_FONTS[0]


def find_font(folder: Path, name: str) -> Path:
    for path in sorted(folder.rglob(f"{name}.ttf")):
        return path
    raise SystemExit(f"{folder} holds no {name}.ttf; README.md here lists the font packages")


@cache
def glyph(font_file: Path, letter: str) -> Image.Image:
    """The letter on a fixed baseline, in a font scaled so that capitals are 9 pixels tall."""
    side = SIDE * OVERSAMPLING
    cap_height = -ImageFont.truetype(font_file, 1000).getbbox("H", anchor="ls")[1] / 1000
    font = ImageFont.truetype(font_file, 9 * OVERSAMPLING / cap_height)
    image = Image.new("L", (side, side))
    ImageDraw.Draw(image).text((side / 2, 11.5 * OVERSAMPLING), letter, 255, font, anchor="ms")
    return image


def pixels(image: Image.Image) -> Floats:
    return np.asarray(image.reduce(OVERSAMPLING), np.float32).ravel()


def distort(image: Image.Image, rng: np.random.Generator) -> Floats:
    """Scale, stretch, turn, slant, shift and dim a glyph, a little and at random."""
    angle, slant = rng.uniform(-0.1, 0.1), rng.uniform(-0.12, 0.12)
    turn = np.array([[np.cos(angle), slant - np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    matrix = turn * [rng.uniform(0.9, 1.1), 1] * rng.uniform(0.93, 1.1)
    centre = np.full(2, image.width / 2)
    shift = centre - matrix @ centre + rng.uniform(-1, 1, 2) * OVERSAMPLING
    coefficients = np.column_stack([matrix, shift]).ravel().tolist()
    moved = image.transform(
        image.size, Image.Transform.AFFINE, coefficients, Image.Resampling.BILINEAR
    )
    return np.round(pixels(moved) * np.float32(rng.uniform(0.75, 1)))


def render(fonts: list[Path], per_letter: int, rng: np.random.Generator) -> Samples:
    classes = np.tile(np.arange(len(LETTERS)), per_letter)
    rows = [distort(glyph(fonts[rng.integers(len(fonts))], LETTERS[c]), rng) for c in classes]
    return np.stack(rows), classes


def forward(layers: Layers, rows: Floats) -> list[Floats]:
    values = [rows]
    for index, (weight, bias) in enumerate(layers, 1):
        sums = values[-1] @ weight.T + bias
        values.append(np.maximum(sums, 0) if index < len(layers) else sums)
    return values


def gradients(layers: Layers, rows: Floats, classes: NDArray[np.int64]) -> list[Floats]:
    """Of the mean cross-entropy, in the order weight, bias, weight, ..."""
    *values, logits = forward(layers, rows)
    error = np.exp(logits - logits.max(axis=1, keepdims=True))
    error /= error.sum(axis=1, keepdims=True)
    error[np.arange(len(classes)), classes] -= 1
    error /= len(classes)
    found: list[Floats] = []
    for (weight, _), inputs in zip(reversed(layers), reversed(values), strict=True):
        found = [error.T @ inputs, error.sum(axis=0), *found]
        error = (error @ weight) * (inputs > 0)
    return found


def train(samples: Samples, rng: np.random.Generator) -> Layers:
    """AdamW with a cosine schedule. The result takes pixels of 0 to 255."""
    rows, classes = samples[0] / np.float32(255), samples[1]
    layers = [
        (rng.normal(0, (2 / n_in) ** 0.5, (n_out, n_in)).astype("f4"), np.zeros(n_out, "f4"))
        for n_in, n_out in itertools.pairwise(WIDTHS)
    ]
    parameters = [array for layer in layers for array in layer]
    moments = [(np.zeros_like(array), np.zeros_like(array)) for array in parameters]
    batches = np.concatenate([rng.permutation(len(rows)) for _ in range(EPOCHS)])
    steps = len(batches) // BATCH
    for step in range(1, steps + 1):
        batch = batches[(step - 1) * BATCH : step * BATCH]
        rate = 1.5e-3 * (1 + float(np.cos(np.pi * step / steps)))
        slopes = gradients(layers, rows[batch], classes[batch])
        for array, slope, (mean, square) in zip(parameters, slopes, moments, strict=True):
            mean += 0.1 * (slope - mean)
            square += 0.001 * (slope * slope - square)
            spread = np.sqrt(square / (1 - 0.999**step)) + 1e-8
            array -= rate * (mean / (1 - 0.9**step) / spread + 0.05 * array)
    layers[0] = (layers[0][0] / np.float32(255), layers[0][1])
    return layers


def save(folder: Path, layers: Layers, inputs: Floats) -> None:
    def line(array: Floats) -> str:
        return ",".join(f"{value:.9g}" for value in array.ravel()) + "\n"

    (folder / "tensors").mkdir(parents=True, exist_ok=True)
    for number, row in enumerate(inputs, 1):
        (folder / "tensors" / f"{number:02}out.txt").write_text(line(row))
    (folder / "weights_and_biases.txt").write_text(
        "".join(
            f"fc{number}.weight:\n{line(weight)}fc{number}.bias:\n{line(bias)}"
            for number, (weight, bias) in enumerate(layers, 1)
        )
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fonts", type=Path, default=Path("/usr/share/fonts"))
    parser.add_argument("--output", type=Path, default=Path(__file__).parent)
    arguments = parser.parse_args()
    seen = [find_font(arguments.fonts, name) for name in TRAINING_FONTS]
    unseen = [find_font(arguments.fonts, name) for name in UNSEEN_FONTS]

    rng = np.random.default_rng(SEED)
    layers = train(render(seen, 4000, rng), rng)
    input_font = find_font(arguments.fonts, INPUT_FONT)
    inputs = np.stack([pixels(glyph(input_font, letter)) for letter in LETTERS])
    save(arguments.output, layers, inputs)

    for title, (rows, classes) in {
        "new renderings of the training fonts": render(seen, 200, rng),
        "renderings of unseen fonts": render(unseen, 200, rng),
        "the bundled inputs": (inputs, np.arange(len(LETTERS))),
    }.items():
        right = int((forward(layers, rows)[-1].argmax(axis=1) == classes).sum())
        print(f"{title}: {right} of {len(rows)} right ({right / len(rows):.1%})")


if __name__ == "__main__":
    main()
