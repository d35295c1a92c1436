import numpy as np


def _ingest(folder, scale=1):
    frames = np.random.default_rng(0).integers(0, 999, (400 * scale, 64, 64), dtype="uint16")
    np.save(folder / "frames.npy", frames)
    return ["ingest", str(folder / "frames.npy"), "{out}", "--chunks", "10"]


CASES = {"ingest": _ingest}
