"""`gs://`, `az://` and missing keys are only parsed: a client for them would leave loopback."""

import os
import signal
import ssl
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from collector.errors import CollectorError, MissingExtra, Unavailable, UsageError
from collector.storage.object_store import (
    BucketUrl,
    MissingObject,
    ObjectStore,
    is_url,
    s3_settings,
)
from tests.support.gateway import Gateway
from tests.support.minio import BUCKET, KEY, SECRET

KEYS = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}


def store(prefix="a", bucket=BUCKET, **options):
    return ObjectStore(BucketUrl("s3", bucket, prefix), **options)


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("s3://b", ("s3", "b", "")),
        ("S3://b/runs/a/", ("s3", "b", "runs/a")),
        ("s3://b/run 1/100%/é@#", ("s3", "b", "run 1/100%/é@#")),
        ("gs://my_bucket.x/a", ("gs", "my_bucket.x", "a")),
        ("az://container/a", ("az", "container", "a")),
    ],
)
def test_a_url_is_a_scheme_a_bucket_and_a_prefix(text, parts):
    assert BucketUrl.parse(text) == BucketUrl(*parts) == BucketUrl.parse(str(BucketUrl(*parts)))
    assert is_url(text)
    assert is_url(Path(text))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("s3://", "is s3://BUCKET/PREFIX"),
        ("s3:/b/a", "is s3://BUCKET/PREFIX"),
        (f"https://{SECRET}@host/b", "is s3://BUCKET/PREFIX"),
        (f"s3://{KEY}:{SECRET}/more@b/a", "from environment variables"),
        (f"s3://b/a?secret={SECRET}", "from environment variables"),
        ("s3://127.0.0.1:9000/b", "from environment variables"),
        ("s3://b/a//c", "has //"),
        ("s3://b/a/../c", "between slashes"),
        ("s3://b/a\n", "cannot be printed"),
        ("s3://b/\udcff", "cannot be printed"),
        ("s3://b/" + "é" * 451, "over 900 bytes"),
    ],
)
def test_a_bad_url_is_refused_with_its_cause_and_no_secret(text, cause):
    with pytest.raises(UsageError, match=cause) as caught:
        BucketUrl.parse(text)
    assert SECRET not in str(caught.value)


def test_a_path_is_no_url():
    assert not any(map(is_url, ["s3", "runs/s3://a", "./s3:/a", "c:/runs", Path("a")]))


def test_variables_may_end_in_a_line_break_or_be_empty():
    clean = KEYS | {"AWS_ENDPOINT_URL": "http://127.0.0.1:9", "AWS_REGION": "here"}
    typed = {name: f" {value}\r\n" for name, value in clean.items()} | {"AWS_SESSION_TOKEN": ""}
    assert s3_settings(typed) == s3_settings(clean)
    assert sorted(s3_settings(clean).values()) == sorted(clean.values())


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({}, "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY;"),
        ({"AWS_EC2_METADATA_DISABLED": "true", "AWS_ROLE_ARN": "r"}, "S3 needs keys"),
        (KEYS | {"AWS_SECRET_ACCESS_KEY": ""}, "set AWS_SECRET_ACCESS_KEY;"),
        (KEYS | {"AWS_SESSION_TOKEN": f"{SECRET}\nb"}, "AWS_SESSION_TOKEN has a line break"),
        (KEYS | {"AWS_ENDPOINT_URL": "127.0.0.1:9"}, "AWS_ENDPOINT_URL must be just https://"),
        (KEYS | {"AWS_ENDPOINT_URL": "http://127.0.0.1:99999"}, "must be just"),
        (KEYS | {"AWS_ENDPOINT_URL": f"http://a:{SECRET}@127.0.0.1"}, "must be just"),
        (KEYS | {"AWS_ENDPOINT_URL_S3": "http://127.0.0.1:9\n"}, "_S3 must be just"),
    ],
)
def test_bad_variables_are_named_and_not_shown(variables, cause):
    with pytest.raises(UsageError, match=cause) as caught:
        s3_settings(variables)
    assert SECRET not in str(caught.value)


@pytest.mark.parametrize(
    "variables",
    [
        {"AWS_WEB_IDENTITY_TOKEN_FILE": "token", "AWS_ROLE_ARN": "role"},
        {"AWS_EC2_METADATA_DISABLED": "false"},
        {"AWS_SKIP_SIGNATURE": "true"},
    ],
)
def test_a_role_takes_the_place_of_keys(variables):
    assert s3_settings(variables) == {}


def test_without_obstore_the_error_names_the_extra(minio, monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore.store", None)
    with pytest.raises(MissingExtra, match=r"rl-collector\[s3\]"):
        store()


def test_an_object_is_created_once_and_read_in_ranges(minio):
    for prefix in ("", "run 1/100%41/é+#"):
        objects = store(prefix)
        assert objects.create("in/x", b"0123456789")
        assert not objects.create("in/x", b"other")
        assert minio.get(f"{prefix}/in/x".lstrip("/")) == b"0123456789"
        assert [objects.read("in/x", 2, size) for size in (0, 3, 99)] == [b"", b"234", b"23456789"]
        assert [each[:2] for each in objects.objects("in")] == [("in/x", 10)]
        assert objects.folders() == ["in"]
    with pytest.raises(MissingObject, match="s3://runs/a/y: it does not exist"):
        store().read("y", 0, 1)


def test_a_listing_has_every_page_and_can_start_after_a_name(gateway):
    names, listed = [f"one/{n:04}" for n in range(1010)], store()
    os.environ["AWS_ENDPOINT_URL"] = gateway.minio.endpoint
    direct = store()
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda name: direct.create(name, b"x"), [*names, "one-more/0"]))
    assert [each.name for each in listed.objects("one")] == names
    assert len(gateway.requests) == 2
    assert [each.name for each in listed.objects("one", after=names[-3])] == names[-2:]
    assert len(gateway.requests) == 3


def assert_every_call_fails(objects, kind, cause):
    calls = [lambda: objects.create("x", b"1"), lambda: objects.read("x", 0, 1), objects.folders]
    for call in (*calls, lambda: list(objects.objects())):
        with pytest.raises(CollectorError, match=f"^cannot .* s3://.*: {cause}") as caught:
            call()
        assert type(caught.value) is kind
        shown = "".join(traceback.format_exception(caught.value))
        assert not any(secret in shown for secret in (KEY, SECRET, "127.0.0.1"))


def test_wrong_keys_and_a_wrong_bucket_are_named(minio):
    assert_every_call_fails(store(bucket="other"), CollectorError, "the server has no such bucket")
    os.environ["AWS_SECRET_ACCESS_KEY"] += "x"
    assert_every_call_fails(store(), CollectorError, "AWS_SECRET_ACCESS_KEY is wrong")
    os.environ["AWS_ACCESS_KEY_ID"] += "x"
    assert_every_call_fails(store(), CollectorError, "the server does not know AWS_ACCESS_KEY_ID")


def test_a_server_that_is_frozen_or_away_is_transient(minio):
    minio.process.send_signal(signal.SIGSTOP)
    assert_every_call_fails(store(timeout=0.1), Unavailable, "the request took over 0.1 s")
    minio.kill()
    assert_every_call_fails(store(), Unavailable, "the server cannot be reached")


def test_what_a_server_repeats_of_a_request_is_not_shown(gateway):
    os.environ["AWS_SESSION_TOKEN"] = SECRET
    for status, code, kind, cause in [
        (503, "SlowDown", Unavailable, r"the server is throttling requests \(503 SlowDown\)"),
        (429, "", Unavailable, r"the server is throttling requests \(429\)"),
        (500, "InternalError", Unavailable, "the server failed"),
        (403, "AccessDenied", CollectorError, "the keys do not allow it"),
        (400, "ExpiredToken", CollectorError, "AWS_SESSION_TOKEN has expired"),
        (400, "Odd", CollectorError, r"the server refuses it \(400 Odd\)"),
        (301, "PermanentRedirect", CollectorError, "the bucket is in another region"),
    ]:
        gateway.answer = lambda request, answer=(status, code): request.refuse(*answer)
        assert_every_call_fails(store(), kind, cause)
    gateway.answer = lambda request: None
    assert_every_call_fails(store(), Unavailable, "the connection to the server broke")


def test_a_private_authority_is_trusted_once_it_is_named(minio, tmp_path):
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=s3 "
        "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE -keyout key -out pem"
    )
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    os.environ["AWS_ENDPOINT_URL"] = minio.endpoint.replace("http", "https")
    assert_every_call_fails(store(), CollectorError, "the server does not speak TLS")
    server, context = Gateway(minio), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "pem", tmp_path / "key")
    server.socket = context.wrap_socket(server.socket, server_side=True)
    with server:
        os.environ["AWS_ENDPOINT_URL"] = server.endpoint.replace("http", "https")
        assert_every_call_fails(store(), CollectorError, "the server's certificate is not trusted")
        os.environ["AWS_CA_BUNDLE"] = str(tmp_path / "pem")
        assert store().create("x", b"1")
