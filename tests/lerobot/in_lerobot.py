"""Runs in LeRobot's environment, for `against_lerobot.py`. It only reports what LeRobot gives.

For each dataset in `wanted.json` it saves the items of some rows. Then LeRobot trains a policy on
one export, adds an episode to it, and records a dataset of its own.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import torch
from lerobot.configs import FeatureType
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.policies.act.configuration_act import ACTConfig
from lerobot.policies.act.modeling_act import ACTPolicy
from lerobot.policies.act.processor_act import make_act_pre_post_processors
from lerobot.utils.feature_utils import dataset_to_policy_features


def load(root, **options):
    return LeRobotDataset("local/x", root=root, video_backend="pyav", **options)


def save_rows(root, rows, path):
    data = load(root)
    items = [data[row] for row in rows or range(len(data))]
    columns = {name: np.array([np.asarray(item[name]) for item in items]) for name in items[0]}
    for name in data.meta.camera_keys:
        columns[name] = (columns[name] * 255).round().astype(np.uint8).transpose(0, 2, 3, 1)
    np.savez(path, **columns, rows=len(data))


def train(root):
    data = load(root, delta_timestamps={"action": [t / 30 for t in range(4)]})
    features = dataset_to_policy_features(data.meta.features)
    actions = {name: each for name, each in features.items() if each.type is FeatureType.ACTION}
    config = ACTConfig(
        input_features={name: each for name, each in features.items() if name not in actions},
        output_features=actions,
        chunk_size=4,
        n_action_steps=4,
        dim_model=32,
        dim_feedforward=32,
        pretrained_backbone_weights=None,
        device="cpu",
    )
    policy, (prepare, _) = ACTPolicy(config), make_act_pre_post_processors(config, data.meta.stats)
    optimizer = torch.optim.Adam(policy.parameters(), 1e-4)
    batch = prepare(next(iter(torch.utils.data.DataLoader(data, 4, shuffle=True))))
    losses = []
    for _ in range(2):
        torch.manual_seed(0)
        loss, _ = policy(batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def record(data, episodes):
    """Random values in every feature."""
    random = np.random.default_rng(0)
    own = {k: v for k, v in data.features.items() if k != "timestamp" and not k.endswith("index")}
    for episode in range(episodes):
        for step in range(12):
            frame = {"task": f"Task {episode + (step > 8)}"}
            for name, each in own.items():
                dtype = "uint8" if each["dtype"] in ("image", "video") else each["dtype"]
                frame[name] = random.uniform(0, 255, each["shape"]).astype(dtype)
            data.add_frame(frame)
        data.save_episode()
    data.finalize()


def main(folder):
    torch.set_num_threads(1)
    for name, (root, rows) in json.loads((folder / "wanted.json").read_text()).items():
        save_rows(root, rows, folder / f"{name}.npz")
    (folder / "losses.json").write_text(json.dumps(train(folder / "arm/lerobot")))

    root = shutil.copytree(folder / "arm/lerobot", folder / "resumed")
    record(LeRobotDataset.resume("local/x", root=root), 1)
    save_rows(root, None, folder / "resumed.npz")

    camera = {"shape": (64, 64, 3), "names": ["height", "width", "channels"]}
    features = {
        "observation.images.video": {"dtype": "video", **camera},
        "observation.images.png": {"dtype": "image", **camera},
        "observation.grid": {"dtype": "int32", "shape": (2, 3), "names": None},
        "action": {"dtype": "float32", "shape": (1,), "names": None},
    }
    record(LeRobotDataset.create("local/x", 10, root=folder / "theirs", features=features), 3)
    save_rows(folder / "theirs", None, folder / "theirs.npz")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
