"""The reference that `make docs` builds has everything that is public."""

import html
import re
import subprocess
import sys

import pytest

from tests.compatibility.interface import PINNED
from tests.support.pages import ROOT


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    out = tmp_path_factory.mktemp("site")
    command = ["mkdocs", "build", "-f", ROOT / "docs/site/mkdocs.yml", "-d", out]
    subprocess.run([sys.executable, "-m", *command], check=True)
    return out


def test_every_public_name_is_described(site):
    page = (site / "docs/api.html").read_text()
    described = re.findall(r'<h\d id="(collector[\w.]*)"', page)
    public = re.findall(r"^(?:async )?((?:collector|[A-Z]\w*)\.[\w.]+)", PINNED.read_text(), re.M)
    assert len(public) > 200
    listed = {  # an attribute may be described in its class's docstring instead
        f"{owner}.{attribute}"
        for owner, text in re.findall(r'<h3 id="([\w.]*)"(.*?)(?=<h[234] |\Z)', page, re.S)
        for attribute in re.findall(r"<b><code>(?:<a [^>]*>)?(\w+)", text)
    }
    found = [f".{name}" for name in (*described, *listed)]
    missing = [
        name
        for name in public
        if "__" not in name and not any(each.endswith(f".{name}") for each in found)
    ]
    assert missing == []


def test_every_command_and_flag_is_listed(site):
    page = html.unescape((site / "docs/commands.html").read_text())
    sections = dict(re.findall(r'<h\d id="(collector[\w-]*)"(.*?)(?=<h\d |\Z)', page, re.S))
    flags = re.findall(r"^\$ (collector[\w -]*?) (--[\w-]+)", PINNED.read_text(), re.M)
    assert len(flags) > 100
    assert [(at, flag) for at, flag in flags if flag not in sections[at.replace(" ", "-")]] == []
