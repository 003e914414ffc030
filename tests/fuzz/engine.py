"""One target under atheris: `python -m tests.fuzz.engine TARGET CORPUS [libFuzzer's flags]`."""

import logging
import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["collector"]):
    from tests.fuzz.targets import TARGETS

logging.disable()
target, corpus = TARGETS[sys.argv.pop(1)], Path(sys.argv[1])
corpus.mkdir(parents=True, exist_ok=True)
for number, example in enumerate(target.examples()):
    (corpus / f"example-{number}").write_bytes(example)
atheris.Setup(sys.argv, target.run)
atheris.Fuzz()
