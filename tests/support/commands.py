"""Commands in the test's own process, which is much quicker than starting one for each."""

import io
import sys
from contextlib import redirect_stderr, redirect_stdout
from types import SimpleNamespace
from unittest import mock

import pytest

from collector.cli.main import main


def call(*args, columns=80):
    """As `processes.run`."""
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["collector", *map(str, args)]),
        mock.patch.dict("os.environ", COLUMNS=str(columns)),
        redirect_stdout(out),
        redirect_stderr(err),
        pytest.raises(SystemExit) as ended,
    ):
        main()
    return SimpleNamespace(
        returncode=ended.value.code, stdout=out.getvalue(), stderr=err.getvalue()
    )


def output(*args, **options):
    result = call(*args, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def refusal(*args, status=2):
    """The one line with which it fails."""
    result = call(*args)
    assert (result.returncode, result.stderr.count("\n")) == (status, 1), result.stderr
    return result.stderr
