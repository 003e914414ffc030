"""Run in a network namespace of its own, where every connection to `PORT` reaches itself.

It exits with 0 if a listener can have the port afterwards.
"""

import fcntl
import os
import socket
import struct
import sys
from contextlib import suppress
from pathlib import Path

import collector
from collector.cli.monitor import fetch
from tests.support.processes import wait_for

PORT = 41260
URL = f"tcp://127.0.0.1:{PORT}"
SET_INTERFACE_FLAGS, UP = 0x8914, 1


def connect_from(first, last):
    Path("/proc/sys/net/ipv4/ip_local_port_range").write_text(f"{first} {last}")


def has_tried():
    names, values = (
        line.split() for line in Path("/proc/net/snmp").read_text().splitlines() if "Tcp:" in line
    )
    return int(values[names.index("ActiveOpens")]) > 0


def is_free():
    with suppress(OSError), socket.create_server(("127.0.0.1", PORT)):
        return True
    return False


def wait_until_free():
    wait_for(has_tried)
    connect_from(PORT + 1, PORT + 1000)
    wait_for(is_free, 15)  # TIME_WAIT lasts for 60 seconds


def main(outer_namespace, who, client_options="", feed_options=""):
    assert os.readlink("/proc/self/ns/net") != outer_namespace, "this would change the host"
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", UP))
    connect_from(PORT, PORT)
    if who == "status":
        with suppress(collector.CollectorError):
            fetch(("127.0.0.1", PORT))
        wait_until_free()
        return
    client = collector.Client(f"{who}://127.0.0.1:{PORT}{client_options}", close_timeout=0)
    sent = client.publish({"x": [1]})
    wait_until_free()
    if who == "tcp":
        with collector.subscribe(URL + feed_options) as feed:
            assert feed.get(60).id == sent


if __name__ == "__main__":
    main(*sys.argv[1:])
