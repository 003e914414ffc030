"""Prefixes as S3 sinks leave them, made with no collector. Use these only inside `Minio`."""

from concurrent.futures import ThreadPoolExecutor

from collector.formats import bucket
from collector.formats.folder.listing import ANNOTATIONS
from collector.storage.object_store import BucketUrl, ObjectStore
from tests.support.folders import annotation_files, committed_files
from tests.support.minio import BUCKET

URL = f"s3://{BUCKET}/a"


def objects_of(folder, uploader=0):
    """A sink's folder as one uploader's objects, by name."""
    own = f"{uploader:016x}"
    files = {f"{ANNOTATIONS}/{own}/{path.name}": path for path in annotation_files(folder)}
    files |= {f"{own}/{path.name}": path for path in committed_files(folder)}
    return {name: path.read_bytes() for name, path in files.items()}


def put(objects, threads=1):
    """Those that are not there yet, and in their order if there is one thread."""
    store = ObjectStore(BucketUrl.parse(URL))
    there = {each.name for each in store.objects()}
    wanted = {bucket.FORMAT: bucket.FORMAT_BYTES} | objects
    new = {name: data for name, data in wanted.items() if name not in there}
    with ThreadPoolExecutor(threads) as pool:
        assert all(pool.map(store.create, new, new.values()))
    return URL


def upload(folder, uploader=0):
    return put(objects_of(folder, uploader))
