import traceback

import pytest

from collector import UsageError
from collector.sinks.files import ArrowOptions, CsvOptions
from collector.transport.nats.stream import StreamOptions
from collector.transport.zmq.options import ZmqListenerOptions


@pytest.mark.parametrize(
    ("model", "name", "text", "value"),
    [
        *[(ArrowOptions, "roll-seconds", t, 0.5) for t in (".5", " 0.5 ", "+0.5", "5e-1", "0.5_0")],
        (ArrowOptions, "roll-bytes", "1.5 kB", 1500),
        (ArrowOptions, "roll-bytes", "9" * 20, 10**20),
        (CsvOptions, "max-field-values", "4k", 4000),
        (StreamOptions, "max-bytes", "1MiB", 1 << 20),
        (StreamOptions, "partitions", "64", 64),
        (StreamOptions, "reclaim", "tRuE", True),
        (StreamOptions, "reclaim", "0", False),
        (ZmqListenerOptions, "key", "not-utf-8-\udce9.key", "not-utf-8-\udce9.key"),
    ],
    ids=ascii,
)
def test_an_option_is_read(model, name, text, value):
    assert getattr(model.parse("it", {name: text}), name.replace("-", "_")) == value


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"replica": "3"}, "it has the unknown option 'replica': did you mean replicas?"),
        ({"replicas": "6"}, "it: the option replicas is a whole number from 1 to 5, and not '6'"),
        ({"max-bytes": "9"}, "it: the option max-bytes is 1MiB or more, and not '9'"),
        (
            {"max-bytes": "x"},
            "it: the option max-bytes: 'x' is not a size such as 4096, 500MB or 8GiB",
        ),
        (
            {"stream": "."},
            "it: the option stream: use 1 to 64 letters, digits, - and _, and not '.'",
        ),
        ({"reclaim": ""}, "it: the option reclaim is true or false"),
    ],
)
def test_a_bad_option_gets_one_line(given, message):
    with pytest.raises(UsageError) as caught:
        StreamOptions.parse("it", given)
    assert str(caught.value) == message


@pytest.mark.parametrize("name", ["max-bytes", "replicas", "stream", "tls"])
def test_bytes_that_are_not_utf_8_are_refused_by_name(name):
    with pytest.raises(UsageError, match=f"the option {name}"):
        StreamOptions.parse("it", {name: "\udce9"})


@pytest.mark.parametrize("name", ["tls", "password"])
def test_a_secret_in_the_wrong_place_is_not_shown(name):
    secret = "hunter2"
    with pytest.raises(UsageError) as caught:
        StreamOptions.parse("it", {"creds": secret, name: secret})
    assert secret not in "".join(traceback.format_exception(caught.value))
    assert secret not in repr(StreamOptions.parse("it", {"creds": secret}))
