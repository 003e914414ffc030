"""A bucket's objects, and the spool of a collector that was killed before it could put more."""

import os

import collector
from tests.compatibility.write.actors import ACTOR, publish_small
from tests.compatibility.write.running import keep_spool, serving
from tests.support.buckets import URL
from tests.support.gateway import Gateway
from tests.support.minio import Minio
from tests.support.processes import wait_for


def _refuse_data(request):
    return request.refuse(403, "AccessDenied") if request.puts_data else request.forward()


def write(out, scratch):
    with Minio(scratch / "minio") as minio, Gateway(minio) as gateway:
        os.environ["AWS_ENDPOINT_URL"] = gateway.endpoint  # `Minio` undoes this
        sink = f"arrow:{URL}?roll-seconds=0.2&compression=lz4"
        with serving(scratch, sink) as server, collector.Client(server.url, ACTOR) as client:
            uploaded = publish_small(client, "uploaded", reward=1)
            client.flush()
            wait_for(lambda: server.status()["sinks"][0]["backlog"] == 0)
            gateway.answer = _refuse_data
            staged = publish_small(client, "staged", reward=2)
            client.flush()
            wait_for(lambda: len(list(server.spool.rglob("*.arrow"))) == 2)
        keep_spool(server, out / "spool")
        for name in minio.names("a"):
            (path := out / "objects" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(minio.get(f"a/{name}"))
    return {"uploaded": uploaded, "staged": staged}
