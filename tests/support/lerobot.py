"""Small LeRobot datasets, laid out by hand as its versions do it. Each frame shows its row."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.support.videos import SIZE, numbered, write_video

CAMERA, FPS = "observation.images.top", 16
LENGTHS, TASKS = (30, 7, 41), ("Pick up the café cup.", "Put it down.")
STARTS = (0, 30, 37)
V2_PATHS = {
    "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
    "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
}
V3_PATHS = {
    "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
    "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
}


def made(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def rows_of(episode):
    frames = np.arange(LENGTHS[episode])
    index = STARTS[episode] + frames
    columns = {
        "observation.state": list(np.outer(index, [1, -0.5]).astype(np.float32)),
        "action": index.astype(np.float32),
        "timestamp": (frames / FPS).astype(np.float32),
        "frame_index": frames,
        "episode_index": np.full(len(frames), episode),
        "index": index,
        "task_index": np.full(len(frames), episode % 2),
    }
    return pa.table(columns)


def write_dataset(root, version, **video):
    """The video has frames that are reordered. In v3, episodes begin between its keyframes."""
    features = {
        CAMERA: {"dtype": "video", "shape": [*SIZE, 3], "names": ["height", "width", "channel"]},
        "observation.state": {"dtype": "float32", "shape": [2], "names": ["elbow", "wrist"]},
        "action": {"dtype": "float32", "shape": [1], "names": None},
    }
    info = {"codebase_version": version, "fps": FPS, "robot_type": "arm", "features": features}
    info |= V3_PATHS if version == "v3.0" else V2_PATHS
    made(root / "meta/info.json").write_text(json.dumps(info))
    listed = [
        {"episode_index": n, "tasks": [TASKS[n % 2]], "length": length}
        for n, length in enumerate(LENGTHS)
    ]
    (_write_v3 if version == "v3.0" else _write_v2)(root, listed, video)
    return root


def _write_v2(root, listed, video):
    tasks = [{"task_index": n, "task": task} for n, task in enumerate(TASKS)]
    for name, rows in (("episodes", listed), ("tasks", tasks)):
        lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        (root / f"meta/{name}.jsonl").write_text(lines, "utf-8")
    for n, length in enumerate(LENGTHS):
        pq.write_table(rows_of(n), made(root / f"data/chunk-000/episode_{n:06}.parquet"))
        path = made(root / f"videos/chunk-000/{CAMERA}/episode_{n:06}.mp4")
        write_video(path, length, rate=FPS, first=STARTS[n], **video)


def _write_v3(root, listed, video):
    for row, start in zip(listed, STARTS, strict=True):
        for kind in ("data", f"videos/{CAMERA}"):
            row |= {f"{kind}/chunk_index": 0, f"{kind}/file_index": 0}
        row[f"videos/{CAMERA}/from_timestamp"] = start / FPS
    file = "chunk-000/file-000"
    pq.write_table(pa.Table.from_pylist(listed), made(root / f"meta/episodes/{file}.parquet"))
    tasks = pa.table({"task_index": [0, 1], "__index_level_0__": list(TASKS)})
    pq.write_table(tasks, root / "meta/tasks.parquet")
    rows = pa.concat_tables(map(rows_of, range(len(LENGTHS))))
    pq.write_table(rows, made(root / f"data/{file}.parquet"))
    write_video(made(root / f"videos/{CAMERA}/{file}.mp4"), sum(LENGTHS), rate=FPS, **video)


def edit_info(root, change):
    info = json.loads((path := root / "meta/info.json").read_text())
    change(info)
    path.write_text(json.dumps(info))


def images(numbers):
    """Exact ones, which are large enough to be taken for a camera's."""
    return np.stack([numbered(number).repeat(2, axis=0) for number in numbers])
