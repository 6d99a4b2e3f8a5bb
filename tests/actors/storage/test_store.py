"""What both stores promise, and how the S3 one meets a misbehaving server."""

import hashlib
import pickle
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import boto3
import pytest

from pissa_serve.actors.storage import s3_client as clients
from pissa_serve.actors.storage.s3_store import PART_BYTES, S3Store
from pissa_serve.actors.storage.store import open_store
from pissa_serve.clients.errors import InvalidRequestError, NotFoundError, StorageError, TooLargeError
from tests.s3 import ACCESS_KEY, SECRET_KEY, unfinished_uploads

LARGE = random.Random(0).randbytes(2**20 + 7) * 17


def keys(store, **options):
    return sorted(info.key for info in store.list(**options))


def test_objects_round_trip(store):
    assert keys(store) == []
    store.put("empty", b"")
    store.put("sub/é %+?[x].txt", b"0123456789")
    store = pickle.loads(pickle.dumps(store))
    assert store.read("empty") == b""
    assert store.at("sub").read_range("é %+?[x].txt", 3, 4) == b"3456"
    assert (keys(store), keys(store, recursive=False)) == (["empty", "sub/é %+?[x].txt"], ["empty"])
    with pytest.raises(TooLargeError):
        store.read("sub/é %+?[x].txt", limit=9)
    with pytest.raises(StorageError, match="ends before byte 12"):
        store.read_range("sub/é %+?[x].txt", 8, 4)
    for _ in range(2):
        store.delete("empty")
    for read in (store.read, lambda key: store.read_range(key, 0, 1)):
        with pytest.raises(NotFoundError, match="a root/empty"):
            read("empty")


@pytest.mark.parametrize("size", [PART_BYTES, len(LARGE)])
def test_a_large_stream_arrives_whole(store, size):
    data = LARGE[:size]
    record = store.write("large", (data[start : start + 3_000_001] for start in range(0, size, 3_000_001)))
    assert (record.size, record.sha256) == (size, hashlib.sha256(data).hexdigest())
    assert store.measure("large") == record


def test_a_failed_stream_changes_nothing(store, request, tmp_path):
    def failing():
        yield LARGE
        raise KeyboardInterrupt

    store.put("file", b"old")
    with pytest.raises(KeyboardInterrupt):
        store.write("file", failing())
    assert store.read("file") == b"old"
    if store.remote:
        assert not unfinished_uploads(request.getfixturevalue("s3_client"), store.location, ["file"])
    else:
        assert [path.name for path in (tmp_path / "a root").iterdir()] == ["file"]


def test_one_of_many_racing_creators_wins(store):
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda number: store.put_if_absent("once", bytes([number])), range(8)))
    assert sum(won) == 1 and store.read("once") == bytes([won.index(True)])


@pytest.mark.parametrize("key", ["../x", "/x", "a/../../x", "a//b", "", ".", "a\\..\\b", "a\0b", "x" * 2000])
def test_keys_stay_below_the_root(tmp_path, key):
    for store in (open_store(str(tmp_path)), open_store("s3://bucket/prefix")):
        for use in (store.at, store.url, store.size, store.delete, lambda key, store=store: store.put(key, b"")):
            with pytest.raises(InvalidRequestError, match="not a plain relative path"):
                use(key)


@pytest.mark.parametrize("location", ["gs://bucket/x", "s3://", "s3://bucket/../x"])
def test_bad_locations_are_refused(location):
    with pytest.raises(InvalidRequestError):
        open_store(location)


def test_the_write_check_leaves_no_trace_and_names_the_cause(tmp_path, s3_bucket, s3_client, monkeypatch):
    open_store(f"{tmp_path}/new/folder").check_writable()
    open_store(s3_bucket).check_writable()
    assert not list(tmp_path.iterdir()) and not unfinished_uploads(s3_client, s3_bucket, [".probe"])
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match="Not a directory"):
        open_store(f"{tmp_path}/file/below").check_writable()
    with pytest.raises(StorageError, match="NoSuchBucket"):
        open_store(f"{s3_bucket}-absent").check_writable()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a wrong secret")
    with pytest.raises(StorageError, match="SignatureDoesNotMatch") as caught:
        open_store(s3_bucket).check_writable()
    assert "a wrong secret" not in str(caught.value)


def test_stores_share_a_client_and_take_up_new_keys_within_a_minute(s3_bucket, tmp_path, monkeypatch):
    def write_keys(secret):
        keys.write_text(f"[default]\naws_access_key_id = {ACCESS_KEY}\naws_secret_access_key = {secret}\n")

    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(keys := tmp_path / "credentials"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setattr(clients, "time", clock := mock.Mock())
    monkeypatch.setattr(boto3, "Session", sessions := mock.Mock(wraps=boto3.Session))
    write_keys("withdrawn")
    clock.monotonic.return_value = 0
    with pytest.raises(StorageError, match="SignatureDoesNotMatch"):
        open_store(s3_bucket).check_writable()
    write_keys(SECRET_KEY)
    clock.monotonic.return_value = 60
    for number in range(20):
        assert open_store(f"{s3_bucket}/{number}").put_if_absent("a", b"1")
    assert sessions.call_count == 2


def test_a_killed_writers_upload_is_discarded(s3_bucket, s3_client):
    s3_client.create_multipart_upload(Bucket=s3_bucket.removeprefix("s3://"), Key="job/file")
    assert unfinished_uploads(s3_client, f"{s3_bucket}/job", ["file"])
    open_store(f"{s3_bucket}/job").discard_unfinished(["file"])
    assert not unfinished_uploads(s3_client, f"{s3_bucket}/job", ["file"])


@pytest.mark.parametrize(
    ("fault", "method", "text"),
    [
        ("503", "PUT", "partNumber=2"),
        ("stall", "PUT", "partNumber=1"),
        ("lost", "POST", "uploadId"),
        ("cut", "GET", ""),
    ],
)
def test_a_passing_fault_is_retried(s3_bucket, s3_proxy, fault, method, text):
    store = S3Store(s3_bucket, timeout=3)
    s3_proxy.spoil(fault, method, text)
    store.put("file", LARGE)
    assert store.read("file") == LARGE
    assert sum(m == method and text in path for m, path in s3_proxy.requests) == 2


def test_a_creator_whose_answer_was_lost_still_wins(s3_bucket, s3_proxy):
    s3_proxy.spoil("lost", "PUT")
    assert open_store(s3_bucket).put_if_absent("once", b"mine")


@pytest.mark.parametrize(("fault", "cause"), [("503", "503"), ("stall", "timeout")])
def test_a_lasting_fault_ends_the_upload(s3_bucket, s3_proxy, s3_client, fault, cause):
    store = S3Store(s3_bucket, timeout=1.5)
    s3_proxy.spoil(fault, "PUT", "partNumber=2", times=100)
    with pytest.raises(StorageError, match=f"Cannot write {s3_bucket}/file.*{cause}"):
        store.put("file", LARGE)
    assert keys(store) == [] and not unfinished_uploads(s3_client, s3_bucket, ["file"])


def test_a_stream_is_made_on_the_callers_thread(store):
    """The producer solves, with collectives and on its current GPU, while it writes."""
    store.write("threads", (threading.current_thread().name.encode() for _ in range(2)))
    assert store.read("threads") == 2 * threading.current_thread().name.encode()


def test_a_short_stream_that_fails_stores_nothing(store):
    with pytest.raises(ZeroDivisionError):
        store.write("file", (bytes(10 // divisor) for divisor in (1, 0)))
    assert keys(store) == []


def test_a_conditional_write_that_met_another_is_retried(s3_bucket, s3_proxy):
    store = open_store(s3_bucket)
    s3_proxy.spoil("409", "PUT", times=2)
    assert store.put_if_absent("once", b"mine") and store.read("once") == b"mine"
    s3_proxy.spoil("409", "PUT", times=100)
    with pytest.raises(StorageError, match="ConditionalRequestConflict"):
        store.put_if_absent("never", b"mine")


def test_the_right_to_list_uploads_is_not_needed(s3_bucket, s3_proxy):
    store = open_store(f"{s3_bucket}/job")
    s3_proxy.spoil("403", "GET", "uploads", times=100)
    store.check_writable()
    store.put("file", LARGE)
    store.discard_unfinished(["file"])
    store.clear()
    assert keys(store) == [] and any("uploads" in path for method, path in s3_proxy.requests if method == "GET")


def test_clearing_can_spare_one_folder(store):
    for key in ("a/1", "a/b/2", "ab/3", "4"):
        store.put(key, b"")
    store.clear(keep="a")
    assert keys(store) == ["a/1", "a/b/2"]


def test_a_folder_says_ahead_that_something_cannot_fit(tmp_path):
    store = open_store(str(tmp_path / "not/made/yet"))
    store.check_room(1)
    with pytest.raises(StorageError, match=r"Cannot write 1,152,921,504,606,846,976 bytes.*free"):
        store.check_room(2**60)
