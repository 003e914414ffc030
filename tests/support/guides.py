"""Follows a page of docs/guides as its reader would, in one real shell.

- A code block whose first line is `# NAME` is saved as that file.
- In a `console` block, a line that starts with `$ ` is typed, and the lines below it are what it
  prints. A line `...` stands for any lines, and a command with none below it may print anything.
- After the comment `<!-- numbers vary -->`, the next block's numbers and ids may differ.
- Other blocks, such as the `sh` block that installs the package, are only read.
"""

import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tests.support.pages import ROOT
from tests.support.processes import free_port

GUIDES = ROOT / "docs/guides"
COLUMNS = 88

_BLOCK = re.compile(r"^(<!-- numbers vary -->\n+)?```(\w+)\n(.*?)^```", re.M | re.S)
_FILE_NAME = re.compile(r"# (\w+\.\w+)\n")
_COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.M)
_PORT = re.compile(r"(?:(?<=127\.0\.0\.1:)|(?<=--port ))\d+")
_NUMBER_OR_ID = re.compile(r"-?(?<![a-z])[\da-f…]*\d[\da-f…,.]*")


@dataclass
class Command:
    typed: str
    shown: str  # what the guide says that it prints
    numbers_vary: bool
    printed: str
    errors: str

    @property
    def is_as_shown(self):
        shown, printed = map(self._stable_lines, (self.shown, self.printed))
        pattern = "".join(r"(.*\n)*" if line == "...\n" else re.escape(line) for line in shown)
        return not shown or re.fullmatch(pattern, "".join(printed)) is not None

    def _stable_lines(self, text):
        if self.numbers_vary:
            text = re.sub(" +", " ", _NUMBER_OR_ID.sub(" 0 ", text))
        return [line.rstrip() + "\n" for line in text.splitlines()]


class Shell:
    """A bash in `folder`. Free ports replace those that a guide names, and the default ones."""

    def __init__(self, folder, env):
        self.folder, self.ports, self.count = Path(folder), {}, 0
        self.outputs = self.folder / ".outputs"
        self.outputs.mkdir()
        url, http = map(self._with_free_ports, ("tcp://127.0.0.1:7776", "127.0.0.1:9464"))
        env = {
            k: v for k, v in os.environ.items() if not k.startswith(("COLLECTOR_", "AWS_"))
        } | env
        env |= {"COLLECTOR_URL": url, "COLLECTOR_LISTEN": url, "COLLECTOR_HTTP": http}
        env |= {"PYTHONPATH": str(ROOT), "COLUMNS": str(COLUMNS), "NO_PROXY": "127.0.0.1"}
        env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        self.bash = subprocess.Popen("bash", cwd=folder, env=env, start_new_session=True, **pipes)

    def _with_free_ports(self, text):
        for port in set(_PORT.findall(text)) - set(self.ports):
            self.ports[port] = str(free_port())
        return _PORT.sub(lambda found: self.ports[found[0]], text)

    def type(self, command):
        """Returns its standard output and standard error. It must succeed, or be killed."""
        self.count += 1
        out, err = (self.outputs / f"{self.count}.{name}" for name in ("out", "err"))
        self.bash.stdin.write(f"{{ {command}\n}} </dev/null >'{out}' 2>'{err}'; echo $?\n")
        status = int(self.bash.stdout.readline())
        if status == 128 + signal.SIGKILL:
            return out.read_text() + "Killed\n", err.read_text()  # as a terminal has it
        assert status == 0, f"`{command}` ended with status {status}:\n{err.read_text()}"
        return out.read_text(), err.read_text()

    def _blocks(self, page):
        return _BLOCK.findall(self._with_free_ports((GUIDES / page).read_text()))

    def files(self, page):
        """The text of each file that the guide shows, by its name."""
        blocks = [block for _, _, block in self._blocks(page)]
        return {name[1]: block for block in blocks if (name := _FILE_NAME.match(block))}

    def follow(self, page):
        """Yields each `Command` of the guide once it has run."""
        for numbers_vary, language, block in self._blocks(page):
            if name := _FILE_NAME.match(block):
                (self.folder / name[1]).write_text(block)
            elif language == "console":
                for typed, shown in _COMMAND.findall(block):
                    yield Command(typed, shown, bool(numbers_vary), *self.type(typed))


@contextmanager
def shell_in(folder, **env):
    """A `Shell`, which ends with the block, as does all that it left in the background."""
    shell = Shell(folder, env)
    with shell.bash:
        try:
            yield shell
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.bash.pid, signal.SIGKILL)
