"""The names and limits of LeRobot's format, and the name that we add to imported episodes."""

INFO_PATH = "meta/info.json"
TASKS_PATH = "meta/tasks.parquet"
STATS_PATH = "meta/stats.json"
DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
EPISODES_FOLDER = "meta/episodes"
EPISODES_PATH = EPISODES_FOLDER + DATA_PATH.removeprefix("data")
FILES_IN_CHUNK = 1000
DATA_MEGABYTES, VIDEO_MEGABYTES = 100, 200  # a file that has reached this takes no more episodes

# Every dataset has these features, which say where a row is. Here are their dtypes.
PLACE_FEATURES = {
    "timestamp": "float32",
    "frame_index": "int64",
    "episode_index": "int64",
    "index": "int64",
    "task_index": "int64",
}
TASK = "task"  # LeRobot adds it to each row that it serves, from `task_index`

# In an imported episode's metadata: its dataset's `fps`, `robot_type`, and features' `names`.
ORIGIN = "lerobot"

# LeRobot adds an episode's start to a float32 time, and wants a frame within 0.1 ms of the sum.
# From 1,024 s on, float32 is coarser than that, so only a start of 0 is safe.
LONGEST_VIDEO_SECONDS = 1000


def file_place(number: int) -> dict[str, int]:
    """What the paths above, and `meta/episodes`, call a file with this running number."""
    return {"chunk_index": number // FILES_IN_CHUNK, "file_index": number % FILES_IN_CHUNK}
