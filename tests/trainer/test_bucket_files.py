"""What a run relies on in a bucket holds on each kind of store."""

import errno
import gc
import gzip
import multiprocessing
import pickle
import random
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import fsspec
import pytest

from tests.support.proxy import refused
from tests.support.stores import on_stores
from trainmaster.api.reasons import Failure
from trainmaster_trainer.output import writer_lock
from trainmaster_trainer.output.writer_lock import WriterLock
from trainmaster_trainer.runtime.failures import name_failure
from trainmaster_trainer.storage.digests import digest_of
from trainmaster_trainer.storage.locations import locate

pytestmark = pytest.mark.slow
everywhere = on_stores("s3", "gs", "az")
LARGE = random.Random(0).randbytes(12 << 20)


def read(file):
    with file.open() as content:
        return content.read()


@everywhere
def test_listings_see_other_writers_and_no_neighbours(store):
    folder = store.at("listed/run")
    assert (folder.exists(), folder.children(), folder.sizes()) == (False, [], {})
    for key in ("run/a", "run/deep/b", "run/deep/er/c", "run-2/d", "run.json"):
        store.files.pipe_file(f"test/listed/{key}", b"four")
    assert [(each.name, each.is_folder()) for each in folder.children()] == [("a", False), ("deep", True)]
    assert (folder.sizes(), folder.sizes(depth=1)) == ({"a": 4, "deep/b": 4, "deep/er/c": 4}, {"a": 4})
    assert [each.location for each in store.at("listed/r*/*/b").matches()] == [store.url("listed/run/deep/b")]
    store.files.rm_file("test/listed/run/a")
    (folder / "a").remove()
    assert (list(folder.sizes(depth=1)), (folder / "a").read_json(), store.at("listed/ru").exists()) == (
        [],
        None,
        False,
    )
    assert "listed" in [each.name for each in store.at("").children()]


@everywhere
def test_a_listing_goes_on_past_its_first_page(store):
    for name in "abcde":
        store.files.pipe_file(f"test/paged/{name}", b"1")
    for nested in (True, False):
        assert [key for key, _ in store.at("")._list("paged/", nested, 2)] == [f"paged/{name}" for name in "abcde"]


@on_stores("gs", "az", among=("gs", "az"))
def test_the_folders_that_a_console_makes_are_no_files(store):
    for key in ("console/", "console/empty/"):
        store.files.pipe_file(f"test/{key}", b"")
    store.files.pipe_file("test/console/a", b"1")
    folder = store.at("console")
    assert [(each.name, each.is_folder()) for each in folder.children()] == [("a", False), ("empty", True)]
    assert (folder.is_folder(), folder.sizes(), (folder / "empty").children()) == (True, {"a": 1}, [])


@on_stores("az", among=("az",))
def test_the_folders_of_a_hierarchical_namespace_are_no_files_and_go_with_their_last(store):
    """Azurite has none, so they are made as Azure lists them."""
    for key in ("real", "real/step"):
        store.files.open(f"test/{key}", "wb", metadata={"hdi_isfolder": "true"}).close()
    ((folder := store.at("real")) / "step/a").write(b"1")
    assert ([each.name for each in folder.children()], folder.sizes()) == (["step"], {"step/a": 1})
    folder.remove_files(".*")
    assert not folder.exists()


@everywhere
@pytest.mark.parametrize("name", ["a #1.txt", "50%25 off?.txt", "[ü]+{0}&.txt"])
def test_a_name_is_only_a_name(store, name):
    folder = store.at(f"named/{len(name)}{ord(name[0])}")
    (folder / "first" / name).write(b"content")
    (folder / "first" / name).move_to(folder / name)
    assert (folder.sizes(), read(folder / name), (folder / name).fetch().read_bytes()) == ({name: 7}, *[b"content"] * 2)


@everywhere
def test_a_large_file_and_an_empty_one_are_published_moved_and_read_in_ranges(store, monkeypatch):
    if store.scheme == "az":
        monkeypatch.setattr("trainmaster_trainer.storage.azure_store._BLOCK_BYTES", 5 << 20)
    folder = store.at("large")
    for name, content in {"large": LARGE, "empty": b""}.items():
        (folder.staging() / name).write_bytes(content)
        folder.publish()
        (target := folder / "moved" / name).write(b"older")
        (folder / name).move_to(target)
        assert read(target) == target.fetch().read_bytes() == content
    assert folder.sizes() == {"moved/large": len(LARGE), "moved/empty": 0}
    with (file := folder / "moved/large").open() as opened:
        assert (opened.seek(-5, 2), opened.read(100), opened.read(1)) == (len(LARGE) - 5, LARGE[-5:], b"")
    assert file.fs.cat_file(file.path, 8, 20) == LARGE[8:20]


@everywhere
def test_a_rewrite_of_the_same_size_changes_the_stamp_and_is_never_mixed_into_a_reading(store):
    (file := store.at("rewritten")).write(LARGE)
    stamp = file.stamp()
    assert file.stamp() == stamp
    with file.open() as opened, pytest.raises(OSError) as raised:
        opened.read(1)
        store.files.pipe_file(file.path, LARGE[::-1])
        opened.read()
    assert (file.stamp() != stamp, name_failure(raised.value).reason) == (True, "StorageUnreachable")


@everywhere
@pytest.mark.parametrize("size", [10, len(LARGE)], ids=["small", "in parts"])
def test_a_file_whose_writer_fails_or_forgets_it_stays_as_it_was(store, size):
    (file := store.at(f"halves/{size}")).write(b"older")
    files = fsspec.url_to_fs(file.url)[0]  # as torch's checkpoints get theirs
    with pytest.raises(ZeroDivisionError), files.open(file.url, "wb", block_size=5 << 20) as opened:
        opened.write(LARGE[:size])
        assert read(file) == b"older"
        opened.write(1 / 0)
    files.open(file.url, "wb", block_size=5 << 20).write(LARGE[:size])
    gc.collect()
    assert read(file) == b"older"
    with files.open(file.url, "wb", block_size=5 << 20) as opened:
        opened.write(LARGE[:size])
    assert read(file) == LARGE[:size]


@on_stores("az", among=("az",))
def test_a_move_that_azure_cannot_copy_itself_goes_through_the_pod_and_one_that_fails_loses_nothing(store):
    source, target = store.at("copied/new"), store.at("copied/model")
    source.write(b"newer")
    target.write(b"older")
    for code in ("AuthorizationFailure", "CannotVerifyCopySource"):
        assert (read(source), read(target)) == (b"newer", b"older")
        with store.behind(lambda _, __, headers, ___, code=code: "x-ms-copy-source" in headers and refused(403, code)):
            try:
                source.move_to(target)
            except PermissionError as error:
                assert "AuthorizationFailure" in str(error)
    assert (source.exists(), read(target)) == (False, b"newer")


@on_stores("gs", "az", among=("gs", "az"))
def test_a_file_that_is_unpacked_on_the_way_is_refused_and_not_cut_short(store):
    header = {"content_encoding": "gzip"}
    options = {"fixed_key_metadata": header} if store.scheme == "gs" else {"content_settings": header}
    store.files.pipe_file("test/encoded.jsonl", gzip.compress(b'{"text": "a"}\n' * 1000), **options)
    with pytest.raises(Failure, match=r"encoded\.jsonl is stored with Content-Encoding: gzip"):
        digest_of(store.at("encoded.jsonl"))


@everywhere
def test_a_forked_worker_reads_what_its_parent_has_open(store):
    (file := store.at("forked")).write(b"content")
    with file.open() as opened, ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        assert pool.submit(read, file).result(120) == opened.read() == read(pickle.loads(pickle.dumps(file)))


@everywhere
def test_of_many_writers_at_once_only_one_gets_a_number(store):
    claim, together = store.at("claims/1"), threading.Barrier(4)

    def take(name):
        together.wait()
        try:
            return claim.create_exclusively(name.encode()) or name
        except FileExistsError:
            return ""

    with ThreadPoolExecutor(4) as writers:
        assert "".join(writers.map(take, "abcd")) == read(claim).decode()


@everywhere
def test_the_lock_refuses_another_job_until_it_is_released(store, monkeypatch):
    monkeypatch.setattr(writer_lock, "_BEAT_SECONDS", 0.2)
    first = WriterLock(root := store.at("locked"), "first", 1)
    try:
        with pytest.raises(Failure, match=r"Another job \(UID first\)"):
            WriterLock(root, "second", 1)
    finally:
        first.release()
    (second := WriterLock(root, "second", 1)).release()
    assert (first.number, second.number, list(root.sizes())) == (1, 2, ["writers/1", "writers/2"])


@everywhere
def test_an_output_that_may_only_be_read_is_named(store):
    with (
        store.behind(lambda method, *_: method in ("PUT", "POST") and refused(403, "AccessDenied")),
        pytest.raises(Failure, match="credentials that may list, read, write and delete") as raised,
    ):
        WriterLock(store.at("read-only"), "job", 1)
    assert raised.value.reason == "OutputNotWritable"


def upload(file):
    with fsspec.url_to_fs(file.url)[0].open(file.url, "wb") as opened:
        opened.write(b"{}")


def publish(file):
    (file.parent.staging() / file.name).write_bytes(b"{}")
    file.parent.publish()


def fetch(file):
    file.parent.forget_fetched()
    file.fetch()


CALLS = {
    "exists": lambda file: file.exists(),
    "children": lambda file: file.parent.children(),
    "sizes": lambda file: file.parent.sizes(),
    "stamp": lambda file: file.stamp(),
    "read_json": lambda file: file.read_json(),
    "write": lambda file: file.write(b"{}"),
    "create": lambda file: (file.parent / f"new-{random.random()}").create_exclusively(b"{}"),
    "move": lambda file: file.move_to(file.parent / "moved"),
    "remove": lambda file: file.remove(),
    **{call.__name__: call for call in (read, upload, publish, fetch)},
}


@on_stores("gs", "az", among=("gs", "az"))
@pytest.mark.parametrize(
    ("status", "reason"), [(403, "BadCredentials"), (502, "StorageUnreachable"), (503, "StorageUnreachable")]
)
def test_no_fault_is_taken_for_absence_and_each_is_named(store, no_waits, status, reason):
    """At each request of each call. Unless access is refused, one that passes is not noticed."""
    file, plan = store.at("faulty/file"), {}

    def fail(*_):
        plan["seen"] += 1
        return plan["seen"] in plan["failing"] and refused(status, "Fault")

    def run(call, failing):
        store.files.pipe_file(file.path, b"{}")
        plan.update(seen=0, failing=failing)
        call(file)
        return plan["seen"]

    with store.behind(fail):
        for name, call in CALLS.items():
            if status != 403:
                run(call, [1])
            failures = []
            for first in range(1, run(call, []) + 1):
                try:
                    run(call, range(first, 1000))
                except OSError as error:
                    failures.append((first, error.errno, name_failure(error).reason))
            assert failures[0][0] == 1, name
            assert {each[1:] for each in failures} == {(errno.EACCES if status == 403 else errno.EIO, reason)}, name


@everywhere
@pytest.mark.parametrize("bucket", ["nobucket", "No_Bucket"])
def test_a_missing_bucket_is_named(store, bucket):
    with pytest.raises(Failure, match=f"there is no (bucket|container) {bucket}") as raised:
        locate(f"{store.scheme}://{bucket}/a.jsonl", {})
    assert raised.value.reason == "DataNotFound"
