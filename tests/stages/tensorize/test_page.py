import re
import shlex
from pathlib import Path

import numpy as np

import collector
from collector.formats.folder.listing import is_folder
from tests.support.processes import run, wait_for

PAGE = Path(__file__).parents[3] / "docs" / "tensorize.md"


def test_the_pages_examples_run_and_print_what_it_shows(serve, monkeypatch):
    service, arrow, names = serve(), Path("data/arrow"), {}
    monkeypatch.chdir(service.folder)
    monkeypatch.setenv("COLLECTOR_URL", service.url)
    for kind, block in re.findall(
        r"^```(python|console)\n(.*?)^```", PAGE.read_text(), re.M | re.S
    ):
        if kind == "python":
            exec(block, names)
            continue
        wait_for(lambda: is_folder(arrow) and list(collector.read(arrow)))
        command, *shown = block.splitlines()
        done = run(*shlex.split(command.removeprefix("$ collector ")))
        assert (done.returncode, done.stderr) == (0, "")
        assert set(shown) - {"..."} <= set(done.stdout.splitlines())

    assert (~names["padding"]).sum(1).tolist() == [2, 0, 5]
    assert names["hp"][0].tolist() == [100, 100, 0, 0, 0, 0, 0, 0]
    assert names["rewarded"].tolist() == [False, True, False]
    assert np.load("from-parquet/data.npy")[0].tolist() == [[100, 0.5], [80, 1.5], [0, 0], [0, 0]]
