"""Files in RelayRL's two layouts."""

import csv
import json

import ml_dtypes
import numpy as np
import pyarrow as pa

ACTOR = "00000075-0000-8000-8000-000000000001"
DTYPES = {
    "NdArray(F16)": np.float16,
    "Tch(Bf16)": ml_dtypes.bfloat16,
    "NdArray(F32)": np.float32,
    "Tch(F64)": np.float64,
    "NdArray(I8)": np.int8,
    "Tch(I16)": np.int16,
    "NdArray(I32)": np.int32,
    "NdArray(I64)": np.int64,
    "Tch(U8)": np.uint8,
    "NdArray(Bool)": np.bool_,
}
_PIECES = {
    "dtype": pa.string(),
    "shape": pa.list_(pa.uint64()),
    "f32": pa.list_(pa.float32()),
    "f64": pa.list_(pa.float64()),
    "binary": pa.binary(),
}
_TENSORS = {f"{t}_{piece}": kind for t in ("obs", "act", "mask") for piece, kind in _PIECES.items()}


def row(obs=None, act=None, mask=None, **cells):
    made = {"backend": "NdArray", "actor": ACTOR, "timestamp": 1775457584}
    made |= dict.fromkeys(_TENSORS) | {"reward": 1.25, "done": False}
    for name, array in {"obs": obs, "act": act, "mask": mask}.items():
        if array is not None:
            made[f"{name}_dtype"] = next(k for k, v in DTYPES.items() if v == array.dtype)
            made[f"{name}_shape"] = list(array.shape)
            if array.dtype in (np.float32, np.float64):
                made[f"{name}_f{8 * array.itemsize}"] = array.ravel().tolist()
            else:
                made[f"{name}_binary"] = array.tobytes()
    return made | cells


def episode(steps=3, start=0):
    return [
        row(np.full(2, start + t, np.float32), np.array([t]), done=t == steps - 1)
        for t in range(steps)
    ]


def write_csv(path, rows):
    def text(value):
        if value is None or isinstance(value, str):
            return value
        return json.dumps(list(value) if isinstance(value, bytes) else value, separators=",:")

    names = ["backend", "actor_id", "timestamp", *_TENSORS, "reward", "done", "aux_data"]
    with open(path, "w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(names)
        for cells in rows:
            writer.writerow(text(cells.get(name.removesuffix("_id"))) for name in names)
    return path


def write_arrow(path, rows):
    first = {"backend": pa.string(), "reward": pa.float32(), "done": pa.bool_()}
    schema = pa.schema(first | {"timestamp": pa.uint64(), "agent_id": pa.string()} | _TENSORS)
    table = pa.Table.from_pylist([cells | {"agent_id": cells["actor"]} for cells in rows], schema)
    with pa.ipc.new_file(path, schema) as writer:
        writer.write_table(table, max_chunksize=2)
    return path
