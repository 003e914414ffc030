"""The torch datasets on `s3://`, with workers."""

import pytest
from torch.utils.data import DataLoader

from collector import Dataset
from collector.torch import EpisodeDataset, StepDataset
from tests.support.buckets import URL, upload
from tests.support.folders import write
from tests.support.trajectories import simple


@pytest.mark.parametrize(("start", "workers"), [("fork", 2), ("spawn", 1)])
def test_workers_fetch_their_own_episodes(minio, tmp_path, start, workers):
    for number in range(4):
        upload(write(tmp_path / str(number % 2), [simple(number)]), number % 2)
    Dataset(URL)  # with the index made, a later opening fetches none of the episodes
    options = {"num_workers": workers, "multiprocessing_context": start, "timeout": 120}
    batches = DataLoader(EpisodeDataset(URL), batch_size=1, collate_fn=list, **options)
    assert sorted(episode.id for [episode] in batches) == sorted(simple(n).id for n in range(4))


@pytest.mark.parametrize("cache_bytes", [1 << 20, 0], ids=["table", "files"])
def test_forked_workers_take_the_same_steps_as_from_a_folder(minio, tmp_path, cache_bytes):
    def rewards(place):
        steps = StepDataset(place, cache_bytes=cache_bytes)
        options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 120}
        return [batch["reward"].tolist() for batch in DataLoader(steps, 4, **options)]

    for number in range(3):
        write(tmp_path / "0", [simple(number)])
    Dataset(upload(tmp_path / "0"))
    assert rewards(URL) == rewards(tmp_path / "0") != []
