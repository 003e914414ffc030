"""An address's credentials and TLS files, as arguments of nats-py's `connect`."""

import base64
import re
import ssl
from typing import Any

from collector.display import quoted
from collector.errors import UsageError, needs_extra
from collector.limits import KIB
from collector.transport.address import Address
from collector.transport.nats.options import BrokerOptions

_MAX_CREDS_BYTES = 256 * KIB
_JWT = re.compile(rb"BEGIN NATS USER JWT-+\s+([\w.=-]+)\s")
_SEED = re.compile(rb"BEGIN USER NKEY SEED-+\s+(SU[A-Z2-7]{56})\s")


def load_security(address: Address, options: BrokerOptions) -> dict[str, Any]:
    """Reads the files that the options name. Raises `UsageError`, which never shows a secret."""
    arguments: dict[str, Any] = {}
    if address.password is not None:
        arguments |= {"user": address.user or "", "password": address.password}
    elif address.user is not None:
        arguments["token"] = address.user
    if options.creds is not None:
        arguments |= _creds(options.creds)
    files = {"tls-ca": options.tls_ca, "tls-cert": options.tls_cert, "tls-key": options.tls_key}
    given = {name: path for name, path in files.items() if path is not None}
    for name, path in given.items():
        _read(name, path, 1)
    if options.tls or given:
        arguments["tls"] = _tls(options.tls_ca, options.tls_cert, options.tls_key)
    return arguments


def _read(name: str, path: str, limit: int) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(limit)
    except (OSError, ValueError) as error:
        # The value is not shown: someone may have put the secret itself where its file belongs.
        reason = getattr(error, "strerror", None) or "it is not a path"
        raise UsageError(f"cannot read the file that the option {name} names: {reason}") from None


def _creds(path: str) -> dict[str, Any]:
    # nats-py's own reader spins for ever on a file that has no JWT, and fails on CRLF.
    text = _read("creds", path, _MAX_CREDS_BYTES)
    jwt, seed = _JWT.search(text), _SEED.search(text)
    if jwt is None or seed is None:
        raise UsageError(f"{quoted(path)} is not a creds file, with a JWT and a seed")
    with needs_extra("nkeys"):
        import nkeys
    key = nkeys.from_seed(bytearray(seed[1]))
    return {
        "user_jwt_cb": lambda: jwt[1],
        "signature_cb": lambda nonce: base64.b64encode(key.sign(nonce.encode())),
    }


def _tls(authority: str | None, certificate: str | None, key: str | None) -> ssl.SSLContext:
    if key and not certificate:
        raise UsageError("the option tls-key needs tls-cert")
    try:
        context = ssl.create_default_context(cafile=authority)
    except ssl.SSLError:
        raise UsageError(f"tls-ca: {quoted(authority)} holds no PEM certificate") from None
    if certificate:
        try:
            # Without a password of ours, OpenSSL asks the terminal for that of an encrypted key.
            context.load_cert_chain(certificate, key, password="")
        except ssl.SSLError:
            raise UsageError(
                f"tls-cert and tls-key: {quoted(certificate)} and {quoted(key or certificate)} "
                "are not a PEM certificate and its unencrypted key"
            ) from None
    return context
