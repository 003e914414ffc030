"""Random batches of rows from Hugging Face `datasets`: its own files, mapped, as numpy arrays.

It takes the folder with `rows.npz`, and prints the CPU seconds of a batch of `numbers.npy`.
"""

import sys
import time
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa


def main(folder: Path) -> None:
    datasets.disable_progress_bars()
    rows, batches = dict(np.load(folder / "rows.npz")), np.load(folder / "numbers.npy").tolist()
    columns = {
        name: pa.FixedSizeListArray.from_arrays(x.ravel(), x.shape[1]) if x.ndim > 1 else x
        for name, x in rows.items()
    }
    datasets.Dataset(pa.table(columns)).save_to_disk(folder / "datasets")
    stored = datasets.load_from_disk(folder / "datasets").with_format("numpy")
    assert np.array_equal(stored[batches[0]]["obs"], rows["obs"][batches[0]])
    started = time.process_time()
    for numbers in batches:
        stored[numbers]
    print((time.process_time() - started) / len(batches))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
