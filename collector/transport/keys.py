"""CURVE key files. A key is one line: its kind and format version, the key in Z85, a remark."""

import logging
import os
import re
from functools import lru_cache
from pathlib import Path

import zmq
from zmq.utils import z85

from collector.errors import UsageError
from collector.limits import MIB
from collector.storage.filesystem import LOCAL, make_directories
from collector.storage.text import decode_text

SECRET, PUBLIC = "curve-secret-1", "curve-public-1"
_MAX_FILE_BYTES = 16 * MIB
_KEY = re.compile(rf"(?:{SECRET}|{PUBLIC})\s+\S{{40}}")

log = logging.getLogger(__name__)


def generate(stem: Path) -> tuple[Path, Path]:
    """Write `stem.key`, readable by its owner alone, and `stem.pub`. Never overwrites."""
    secret_path, public_path = (stem.with_name(stem.name + end) for end in (".key", ".pub"))
    for path in (secret_path, public_path):
        if path.exists():
            raise UsageError(f"{path} exists already; a key is never overwritten")
    make_directories(LOCAL, stem.parent)
    public, secret = zmq.curve_keypair()
    with open(os.open(secret_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        file.write(f"{SECRET} {secret.decode()}\n")
    public_path.write_text(f"{PUBLIC} {public.decode()}\n")
    return secret_path, public_path


def read_secret(path: str) -> bytes:
    keys = _read(Path(path), SECRET)
    if len(keys) != 1:
        raise UsageError(f"{path} holds {len(keys)} keys, where one is needed")
    return keys[0]


def read_public(path: str) -> list[bytes]:
    """The public keys in a file, or in all the `.pub` files of a folder: in order, once each."""
    files = sorted(Path(path).glob("*.pub")) if os.path.isdir(path) else [Path(path)]
    return list(dict.fromkeys(key for file in files for key in _read(file, PUBLIC)))


def _read(path: Path, kind: str) -> list[bytes]:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        # Someone may have given the key itself in place of its path.
        shown = "that was given" if len(str(path)) == 40 and not path.suffix else path
        raise UsageError(f"cannot read the key file {shown}: {error.strerror}") from None
    if len(data) > _MAX_FILE_BYTES:
        raise UsageError(f"{path} is too large for a key file")
    keys = []
    for number, line in enumerate(decode_text(data, str(path)).splitlines(), 1):
        _refuse_joined_key(line, f"{path}, line {number}")
        words = line.split()
        if not words or words[0].startswith("#"):
            continue
        if words[0] != kind or len(words) < 2 or not _is_key(words[1]):
            wanted = "a secret key (.key)" if kind == SECRET else "a public key (.pub)"
            raise UsageError(f"{path}, line {number}: not {wanted} from `collector keygen`")
        keys.append(words[1].encode())
    return keys


def _refuse_joined_key(line: str, where: str) -> None:
    """`cat` joins two lines if the first has no line break.

    Such a key is never read, since a remark may just as well name a key that was revoked.
    """
    for key in _KEY.finditer(line):
        before = line[: key.start()]
        if not before.strip("# \t\ufeff"):  # the line's own key, perhaps commented out
            continue
        if not (before.lstrip().startswith("#") and before[-1].isspace()):
            raise UsageError(
                f"{where}: a key is joined to the text before it, at column {key.start() + 1}; "
                "give each key a line of its own"
            )
        _warn_of_comment(where)


@lru_cache(1024)  # once, though a client reads its files at every reconnect
def _warn_of_comment(where: str) -> None:
    log.warning("%s: the key after the text of this comment is not read", where)


def _is_key(text: str) -> bool:
    try:
        return len(z85.decode(text)) == 32
    except Exception:  # z85 has none of its own: KeyError, ValueError and struct.error all occur
        return False
