import numpy as np
from PIL import Image

from gpukernels.paint.simulation import cartoon


def label(folder, scale=1):
    masks = np.random.default_rng(0).random((32 * scale, 200, 300)) < 0.55
    np.save(folder / "masks.npy", masks.astype(np.uint8))
    return ["label", str(folder / "masks.npy"), "{out}"]


def paint(folder, scale=1):
    lines, painted = cartoon(3 * scale, (200, 240))
    (folder / "lines").mkdir()
    for number, drawing in enumerate(lines, start=1):
        Image.fromarray(drawing).save(folder / f"lines/A{number:04d}.png")
    Image.fromarray(painted[0]).save(folder / "A0001.png")
    return ["paint", str(folder / "lines"), "{out}", "--keys", str(folder / "A0001.png")]


CASES = {"label": label, "paint": paint}
