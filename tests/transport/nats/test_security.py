import base64
import binascii
import json
import logging
import os
import subprocess

import nkeys
import pytest

from collector.errors import CollectorError, Unavailable, UsageError
from collector.sinks.nats import NatsSink
from collector.transport.address import Address
from tests.support.jetstream import Reader, noise, store
from tests.support.nats import Broker
from tests.support.outbox import until

SECRET = "hunter2/secret"
IN_URL = "hunter2%2Fsecret"


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """A folder of self-signed certificates for 127.0.0.1, each of which is its own authority."""
    folder = tmp_path_factory.mktemp("pem")
    for name in ("server", "client", "stranger"):
        command = (
            f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 "
            f"-subj /CN={name} -addext subjectAltName=IP:127.0.0.1 "
            f"-keyout {name}.key -out {name}.pem"
        )
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder


class Identity:
    """An operator, account or user, as `nsc` would make it."""

    def __init__(self, kind):
        prefix = {"operator": 14 << 3, "account": 0, "user": 20 << 3}[kind]
        raw = bytes([18 << 3 | prefix >> 5, (prefix & 31) << 3]) + os.urandom(32)
        raw += binascii.crc_hqx(raw, 0).to_bytes(2, "little")
        self.kind, self.seed = kind, base64.b32encode(raw).rstrip(b"=").decode()
        self.key = nkeys.from_seed(bytearray(self.seed.encode()))
        self.public = self.key.public_key.decode()

    def vouch(self, subject, **claims):
        def encoded(data):
            return base64.urlsafe_b64encode(data).rstrip(b"=")

        claims |= {"type": subject.kind, "version": 2}
        body = {"iss": self.public, "sub": subject.public, "iat": 1, "nats": claims}
        parts = ({"typ": "JWT", "alg": "ed25519-nkey"}, body)
        signed = b".".join(encoded(json.dumps(part).encode()) for part in parts)
        return (signed + b"." + encoded(self.key.sign(signed))).decode()


def write_creds(path, account, newline="\n"):
    user = Identity("user")
    lines = [
        "-----BEGIN NATS USER JWT-----",
        account.vouch(user, subs=-1, data=-1, payload=-1),
        "------END NATS USER JWT------",
        "-----BEGIN USER NKEY SEED-----",
        user.seed,
        "------END USER NKEY SEED------",
    ]
    path.write_bytes(newline.join(lines).encode())
    return path


async def carries(url):
    await store(url, [noise(0)])
    async with Reader(url) as reader:
        return await reader.through("t0") == ["t0"]


async def refusal(url):
    """Why a sink stores nothing. It is no passing failure, and a feed gives the same reason."""
    with pytest.raises(CollectorError) as caught:
        await store(url, [noise(1)])
    assert not isinstance(caught.value, Unavailable), caught.value
    async with Reader(url) as reader:
        await until(lambda: "connecting" not in (reader.inlet.problem or "connecting"))
    return f"{caught.value} {reader.inlet.problem}"


@pytest.mark.parametrize(
    ("rule", "right"),
    [(f'token: "{SECRET}"', IN_URL), (f'user: ann, password: "{SECRET}"', f"ann:{IN_URL}")],
)
async def test_a_token_or_password_is_needed_and_never_shown(tmp_path, caplog, rule, right):
    caplog.set_level(logging.DEBUG)
    with Broker(tmp_path, f"authorization {{ {rule} }}") as locked:
        for wrong in ("", f"{right}x@"):
            reasons = await refusal(f"nats://{wrong}{locked.host}")
            assert reasons.count("refused the credentials") == 2
            assert "hunter2" not in reasons
        assert locked.stream() is None
        assert await carries(f"nats://{right}@{locked.host}")
    assert "hunter2" not in caplog.text


async def test_a_denied_subject_is_named(tmp_path):
    user = '{user: ann, password: pw, permissions: {publish: {deny: "collector.>"}}}'
    with Broker(tmp_path, f"authorization {{ users: [{user}] }}") as locked:
        reasons = await refusal(f"nats://ann:pw@{locked.host}")
    assert reasons.count("denies these credentials") == 2
    assert "collector.stream.trajectories" in reasons


async def test_creds_files(tmp_path):
    operator, account, system = Identity("operator"), Identity("account"), Identity("account")
    limits = dict.fromkeys(("subs", "data", "payload", "conn", "disk_storage", "streams"), -1)
    accounts = (
        f"{account.public}: {operator.vouch(account, limits=limits)}, "
        f"{system.public}: {operator.vouch(system)}"
    )
    config = (
        f"operator: {operator.vouch(operator)}\nsystem_account: {system.public}\n"
        f"resolver: MEMORY\nresolver_preload: {{ {accounts} }}"
    )
    with Broker(tmp_path, config) as locked:
        unknown = write_creds(tmp_path / "unknown.creds", Identity("account"))
        assert "refused the credentials" in await refusal(f"{locked.url}?creds={unknown}")
        known = write_creds(tmp_path / "known.creds", account, newline="\r\n")
        assert await carries(f"{locked.url}?creds={known}")


async def test_tls_checks_both_sides(tmp_path, pem):
    config = (
        f'tls {{ cert_file: "{pem}/server.pem", key_file: "{pem}/server.key", '
        f'ca_file: "{pem}/client.pem", verify: true, timeout: 30 }}'
    )
    with Broker(tmp_path, config) as secure:
        for options in ("", "?tls", f"?tls-ca={pem}/stranger.pem"):
            assert "is not trusted" in await refusal(secure.url + options)
        url = f"{secure.url}?tls-ca={pem}/server.pem"
        for options in ("", f"&tls-cert={pem}/stranger.pem&tls-key={pem}/stranger.key"):
            assert "check tls-cert" in await refusal(url + options)
        assert await carries(f"{url}&tls-cert={pem}/client.pem&tls-key={pem}/client.key")


async def test_tls_is_never_given_up_for_plain_text(tmp_path):
    with Broker(tmp_path) as plain:
        assert "does not offer TLS" in await refusal(f"{plain.url}?tls")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ("creds=hunter2", "option creds names: No such file"),
        ("tls-ca={pem}", "option tls-ca names: Is a directory"),
        ("creds={pem}/client.key", "is not a creds file"),
        ("tls-ca={pem}/client.key", "holds no PEM certificate"),
        ("tls-key={pem}/client.key", "needs tls-cert"),
        ("tls-cert={pem}/client.pem&tls-key={pem}/server.key", "and its unencrypted key"),
    ],
)
def test_a_bad_file_is_one_line_before_any_connection(pem, options, complaint):
    with pytest.raises(UsageError, match=complaint) as caught:
        NatsSink(Address.parse(f"nats://127.0.0.1:1?{options.format(pem=pem)}"))
    assert "hunter2" not in str(caught.value)


async def test_tls_checks_the_name_in_the_url_and_not_its_address(tmp_path, pem):
    config = f'tls {{ cert_file: "{pem}/server.pem", key_file: "{pem}/server.key" }}'
    with Broker(tmp_path, config) as secure:
        reasons = await refusal(f"nats://localhost:{secure.port}?tls-ca={pem}/server.pem")
    assert reasons.count("not valid for 'localhost'") == 2
