"""RUN PEDESTAL GAIN OUT N: a raw set to float32 energies, in sums of N frames, as plain binary."""

import sys
from pathlib import Path

import aare
import numpy as np

run, pedestal_file, gain_file, out, n_text = sys.argv[1:]
pedestal, gain = (np.load(path).astype("f4") for path in (pedestal_file, gain_file))
file, n = aare.File(run), int(n_text)
batch = max(n, 10)
with Path(out).open("wb") as stored:
    for start in range(0, file.total_frames, batch):
        raw = file.read_n(min(batch, file.total_frames - start))
        energy = aare.apply_calibration(raw, pd=pedestal, cal=gain, n_threads=2)
        (energy.sum(axis=0, dtype="f8").astype("f4") if n > 1 else energy).tofile(stored)
