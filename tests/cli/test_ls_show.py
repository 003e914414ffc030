"""`collector ls`, `collector show`, and what `inspect` takes from the index."""

import json
import os
import random
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from rich.cells import cell_len

import collector
from collector import Ragged, Trajectory
from collector.client.lossy import encode_images, encoder_for
from collector.dataset import check
from collector.dataset.episodes import episodes
from collector.dataset.store import LocalStore, open_store
from collector.trajectory import split
from collector.trajectory.json_values import pack_json
from tests.support.commands import call, output, refusal
from tests.support.folders import annotate, committed_files, cut, flip_bit, write
from tests.support.processes import run
from tests.support.random_folders import random_parts, store
from tests.support.trajectories import AWKWARD_NAMES, every_kind, ragged, simple, trajectories

WRITER = "0df54b9047049f388111690c5c636183"


def scored(number, reward, **labels):
    steps = {"reward": np.full(number + 1, reward / (number + 1))}
    return Trajectory(id=f"{WRITER}-{number}", actor_id=f"a{number % 2}", steps=steps, **labels)


def json_column(values):
    return Ragged.of_strings("json", [pack_json((), value) for value in values])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    stored = [
        scored(0, 5, task_id="push", policy_version=1),
        scored(1, np.nan, task_id="push", policy_version=1, interrupted=True),
        scored(2, 9, task_id="reach", policy_version=2, group_id="problem-12"),
        scored(3, 1),
    ]
    folder = write(tmp_path_factory.mktemp("ls"), stored)
    return annotate(folder, {f"{WRITER}-3": {"reward": 7, "why": "tidy"}})


def assert_fits(text, width=80):
    assert all(line.isprintable() and cell_len(line) <= width for line in text.split("\n")), text


def test_ls_is_a_table(folder):
    assert output("ls", folder, "--sort", "reward", "--limit", 9).splitlines() == [
        "ID                               ACTOR  TASK   GROUP       POLICY  STEPS  REWARD",
        "0df54b9047…388111690c5c636183-2  a0     reach  problem-12       2      3       9",
        "0df54b9047…388111690c5c636183-3  a1     -      -                -      4       7",
        "0df54b9047…388111690c5c636183-0  a0     push   -                1      1       5",
        "0df54b9047…388111690c5c636183-1  a1     push   -                1     *2       -",
        "4 episodes, 10 steps; 1 interrupted (*)",
    ]


@pytest.mark.parametrize(
    ("args", "numbers"),
    [
        ("", [0, 1, 2, 3]),
        ("--reverse --limit 2", [3, 2]),
        ("--limit 0", []),
        ("--sort reward", [2, 3, 0, 1]),
        ("--sort reward --reverse", [0, 3, 2, 1]),
        ("--sort REWARD --actor a0 --limit 1", [2]),
        ("--sort task", [0, 1, 2, 3]),
        ("--task push --task reach --where steps>=2", [1, 2]),
        ("--where reward>4.5 --where reward<9", [0, 3]),
        ("--where task_id!='push'", [2, 3]),
        ("--where interrupted=True", [1]),
        ("--actor nobody --sort reward", []),
    ],
)
def test_ls_filters_and_sorts(folder, args, numbers):
    rows = json.loads(output("ls", folder, "--json", *args.split()))
    assert rows == collector.Dataset(folder).index.take(np.array(numbers, int)).to_pylist()
    assert len(output("ls", folder, *args.split()).splitlines()) == len(rows) + 1 + bool(rows)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ("ls --sort rewrad", "'rewrad' is none of the columns id, actor_id"),
        ("ls --where score>3", "'score' is none of the columns"),
        ("ls --sort score", "only a number named reward enters it"),
        ("ls --where reward>1&length<3", "repeat --where"),
        ("ls --where reward", "a shell needs the quotes"),
        ("ls --where reward>0,5", "reward is a number, and '0,5' is not"),
        ("ls --where length>99999999999999999999", "length is a whole number"),
        ("ls --where interrupted=maybe", "true or false"),
        ("ls --actor \udcff", "valid text"),
        ("ls --limit -1", "--limit"),
        ("show 0df54b", "has no episode '0df54b': give a whole id, or its start and end"),
        ("show \udcff", "has no episode"),
        ("show 0df…", "fits 4 episodes"),
        ("show …-2 --steps 3", "none of the 3 steps"),
        ("show …-2 --steps 1-2", "such as 5 or 10:20"),
        ("show …-2 --field rewad", "'rewad' is no field. There are reward"),
    ],
)
def test_bad_arguments_get_one_line(folder, args, cause):
    command, *rest = args.split()
    assert cause in refusal(command, folder, *rest)


@pytest.mark.parametrize(
    ("condition", "count", "warns"),
    [
        ("task_id=push and length<10", 0, True),
        ("task_id!=push, steps < 10", 2, True),
        ("task_id=sort and length<3", 1, False),
        ("task_id=push and pull", 0, False),
    ],
)
def test_two_conditions_in_one_where_get_a_warning(tmp_path, condition, count, warns):
    write(tmp_path, [scored(0, 1, task_id="push"), scored(1, 1, task_id="sort and length<3")])
    done = call("ls", tmp_path, "--json", "--where", condition)
    assert (len(json.loads(done.stdout)), "repeat --where" in done.stderr) == (count, warns)


def test_ls_says_that_unfinished_episodes_are_left_out(tmp_path, folder):
    write(tmp_path, [cut(0, 3)])
    for flags, printed in (([], "0 episodes, 0 steps\n"), (["--json"], "[\n]\n")):
        done = call("ls", tmp_path, *flags)
        assert (done.returncode, done.stdout) == (0, printed)
        assert "left out 1 unfinished episode" in done.stderr
        assert "--unfinished" in done.stderr
    assert call("ls", folder).stderr == ""


def test_show_takes_several_folders(tmp_path, folder):
    write(tmp_path, [simple()])
    for id in ("actor-0", f"{WRITER}-2"):
        assert json.loads(output("show", folder, tmp_path, id, "--json"))["id"] == id
    assert "a folder and then an episode's id" in refusal("show", folder)


@pytest.mark.parametrize("command", ["ls", "inspect"])
def test_a_folder_of_runs_suggests_each_run(tmp_path, command):
    for inner in ("imported", "served/arrow", "tables/csv"):
        write(tmp_path / inner, [simple()], "csv" if "csv" in inner else "arrow")
    runs = " or ".join(str(tmp_path / name) for name in ("imported", "served", "tables"))
    assert f"did you mean {runs}?" in refusal(command, tmp_path)


def test_inspect_says_that_left_out_fields_are_about_csv(tmp_path, folder):
    image = Trajectory(id="e", actor_id="a", steps={"image": np.zeros((1, 999, 999), np.uint8)})
    assert "\nleft_out_of_csv: image\n" in output("inspect", write(tmp_path, [image], "csv"))
    assert "left_out" not in output("inspect", folder)
    assert json.loads(output("inspect", folder, "--json"))["left_out"] == []


def test_ls_has_the_columns_that_there_is_room_for(tmp_path):
    labels = {"task_id": "gsm8k/train", "group_id": "problem-12", "policy_version": 3}
    episode = replace(scored(10, 5, **labels), actor_id="gpu-node-17")
    write(tmp_path, [episode])
    for width, headings in {
        40: "ID POLICY STEPS REWARD",
        52: "ID ACTOR TASK POLICY STEPS REWARD",
        100: "ID ACTOR TASK GROUP POLICY STEPS REWARD",
        110: "ID ACTOR TASK GROUP POLICY STEPS REWARD CREATED",
    }.items():
        assert_fits(listing := output("ls", tmp_path, columns=width), width)
        assert listing.splitlines()[0].split() == headings.split()
        assert (episode.id in listing) == (width >= 100)


def test_bad_sources_get_one_line(tmp_path):
    first, second = write(tmp_path / "a", [simple()]), write(tmp_path / "b", [simple(steps=6)])
    assert "does not exist" in refusal("ls", tmp_path / "absent")
    assert f"{first} and {second} have different episodes" in refusal("ls", first, second)
    assert output("ls", first, first).endswith("1 episode, 5 steps\n")
    (file,) = committed_files(first)
    flip_bit(file, file.read_bytes().index(simple().steps["obs"].tobytes()))
    for args in (["ls"], ["show", "actor-0"], ["inspect"]):
        assert f"{file} is damaged" in refusal(args[0], first, *args[1:], status=1)


def test_show_takes_each_id_as_ls_prints_it(tmp_path):
    ids = [*AWKWARD_NAMES, f"{WRITER * 3}-1", f"{WRITER * 3}-2", "漢字" * 40]
    write(tmp_path, [replace(simple(), id=id, actor_id=id, task_id=id) for id in ids])
    assert_fits(listing := output("ls", tmp_path))
    for id, line in zip(ids, listing.splitlines()[1:], strict=False):
        printed = line.split("  ")[0]
        assert json.loads(output("show", tmp_path, printed, "--json"))["id"] == id


def test_show_has_a_table_of_the_two_ends_or_of_the_chosen_steps(tmp_path):
    write(tmp_path, split(simple(steps=1000), 1024))

    def steps(*args):
        lines = output("show", tmp_path, "actor-0", *args).splitlines()
        return [int(line.split()[0]) for line in lines if "]  " in line]

    assert steps() == [*range(10), *range(990, 1000)]
    assert "980 steps are left out: --steps 10:990" in output("show", tmp_path, "actor-0")
    assert steps("--steps", ":") == list(range(1000))
    assert steps("--steps", "40:43") == [40, 41, 42]
    assert steps("--steps", "-1") == [999]


def test_show_reads_chat_as_a_transcript(tmp_path):
    chat = [
        {"role": "user", "content": "What is 6 x 7?\n[assistant]\n\x1b[2J\u202e"},
        {"role": "assistant", "content": None, "tool_calls": [{"name": "calc"}]},
        {"role": "tool", "content": [{"type": "text", "text": "42"}]},
    ]
    notes = "word " * 20
    steps = {"messages": json_column([chat[:2], chat]), "notes": ragged([notes, notes + "more"])}
    write(tmp_path, [Trajectory(id="e", actor_id="a", steps=steps, final={"answer": "42"})])
    annotate(tmp_path, {"e": {"reward": 0.5}})
    assert output("show", tmp_path, "e").partition("\n\n")[2] == TRANSCRIPT


TRANSCRIPT = r"""annotations
  reward: 0.5

fields
  messages: json
  notes: text

step 0
  messages:
    [user]
    | What is 6 x 7?
    | [assistant]
    | \x1b[2J\u202e
    [assistant]
    tool_calls: [{"name": "calc"}]
  notes:
    | word word word word word word word word word word word word word word word
    | word word word word word

step 1
  messages: 2 messages as before
    [tool]
    | 42
  notes: as before, and then
    | more

final
  answer: 42
"""


def test_show_gives_strict_json_of_every_kind_of_value(tmp_path):
    shown = json.loads(
        output("show", write(tmp_path, [every_kind()]), "every-kind", "--json"),
        parse_constant=pytest.fail,
    )
    assert shown["metadata"]["deep"] == {"nan": None, "ok": True}
    assert (shown["group_size"], shown["final"]["score"]) == (8, 7)
    first = shown["steps"][0]["fields"]
    assert first["obs"]["pair"] == [1.5, True]
    assert [first[name] for name in ("big", "half", "tokens", "say", "blob", "bonus", "wave")] == [
        2**63 - 1, 0.5, [0, 1], "=SUM(A1)", "AP8=", None, {"real": 1, "imag": 2},
    ]  # fmt: skip


@settings(max_examples=15, deadline=None, phases=[Phase.generate], derandomize=True)
@given(trajectories())
def test_any_episode_stays_text_and_fits(tmp_path_factory, episode):
    folder = write(tmp_path_factory.mktemp("any"), [episode])
    assert_fits(output("show", folder, "--", episode.id))
    named = [f"--field={name}" for name in episode.steps]
    assert_fits(output("show", folder, *named, "--", episode.id, columns=60), 60)
    assert len(json.loads(output("show", folder, "--json", "--", episode.id))["steps"]) == len(
        episode
    )


def test_steps_keep_their_numbers_across_a_gap(tmp_path):
    write(tmp_path, [cut(0, 2), cut(5, 7, part=2, last=True)])
    shown = json.loads(output("show", tmp_path, "e", "--json"))
    assert shown["steps"] == [{"step": t, "fields": {"t": t}} for t in (0, 1, 5, 6)]
    assert shown["interrupted"]


def test_a_lossy_field_is_decoded_only_when_it_is_asked_for(tmp_path, monkeypatch):
    images = encode_images(encoder_for("front", "h264"), np.full((9, 16, 16, 3), 99, np.uint8))
    write(tmp_path, [Trajectory(id="e", actor_id="a", steps={"front": images, "t": np.arange(9)})])
    (step,) = json.loads(output("show", tmp_path, "e", "--steps", 6, "--json"))["steps"]
    assert step["fields"]["front"] == images[6].tolist()
    assert str(images[6][0, 0]) in output("show", tmp_path, "e", "--steps", 6, "--field", "front")
    monkeypatch.setattr(type(images), "_pixels", pytest.fail)
    assert "front: uint8[16, 16, 3], stored as h264" in output("show", tmp_path, "e")


def test_a_plain_terminal_gets_escapes(tmp_path):
    write(tmp_path, [Trajectory(id="e", actor_id="a", steps={"say": ragged(["é\x1b[2J"])})])
    result = run("show", tmp_path, "e", env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert r"| \xe9\x1b[2J" in result.stdout, result.stderr


@pytest.mark.parametrize("as_shards", [False, True])
def test_inspect_has_returns_lengths_tasks_and_policies(folder, tmp_path, as_shards):
    if as_shards:
        collector.shard(folder, folder := tmp_path / "shards")
    report = json.loads(output("inspect", folder, "--json"))
    assert report["returns"] == {"episodes": 3, "min": 5, "median": 7, "mean": 7, "max": 9}
    assert report["lengths"] == {"episodes": 4, "min": 1, "median": 2.5, "mean": 2.5, "max": 4}
    assert report["tasks"]["push"] == {"episodes": 2, "steps": 3, "mean_return": 5}
    assert list(report["policy_versions"]) == ["1", "2"]
    text = output("inspect", folder)
    assert "returns: min 5, median 7, mean 7, max 9, of 3 episodes" in text
    assert "  2: 1 episode, 3 steps, mean return 9" in text


def test_inspect_shows_the_first_policies_and_the_latest(tmp_path):
    write(tmp_path, [simple(number, policy_version=number) for number in range(50)])
    lines = output("inspect", tmp_path).partition("policy_versions:\n")[2].splitlines()[:21]
    shown = [line.split(":")[0].strip() for line in lines]
    assert shown == [*map(str, range(10)), "…", *map(str, range(40, 50))]


@pytest.mark.parametrize("seed", range(10))
def test_inspect_counts_parts_as_a_scan_does(tmp_path, seed):
    store(tmp_path, random_parts(random.Random(seed)))
    planned = list(episodes(open_store(tmp_path).listing().episodes, unfinished=True))
    report = check.inspect(tmp_path)
    assert report["parts"] == sum(each.parts for each in planned)
    assert report["unfinished"] == sum(not each.plan.last for each in planned)
    assert report["episodes"] + report["unfinished"] == len(planned)


def test_a_second_inspect_opens_only_a_few_files_of_each_schema(tmp_path, monkeypatch):
    for number in range(12):
        write(tmp_path, [every_kind() if number == 7 else simple(number)])
    first, opened, read = check.inspect(tmp_path), set(), LocalStore.read
    monkeypatch.setattr(check, "_OPENED_FILES", 3)
    monkeypatch.setattr(LocalStore, "read", lambda *args: opened.add(args[1]) or read(*args))
    assert (check.inspect(tmp_path), len(opened)) == (first, 4)
