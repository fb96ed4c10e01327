import os
import sys
import zipfile
from pathlib import Path

import fsspec
import pytest
from file_helpers import write
from fsspec.spec import AbstractFileSystem
from helpers import listed, restored, run_python, state_after

import jaxrebatch as jr


@pytest.fixture(params=["local", "file", "memory"])
def folder(request, tmp_path):
    prefixes = {"local": "", "file": "file://", "memory": "memory:/"}
    return f"{prefixes[request.param]}{tmp_path}"


def named(folder, *names):
    for name in names:
        write(f"{folder}/{name}", name.encode())


def test_matches_are_sorted_and_a_list_keeps_its_order(folder):
    named(folder, "b.txt", "a.txt", "c.log", "sub/d.txt")
    assert list(jr.read_text(f"{folder}/*.txt")) == ["a.txt", "b.txt"]
    assert list(jr.read_text([f"{folder}/c.log", f"{folder}/?.txt"])) == ["c.log", "a.txt", "b.txt"]
    assert list(jr.read_text({f"{folder}/b.txt", f"{folder}/a.txt"})) == ["a.txt", "b.txt"]
    assert list(jr.read_text(f"{folder}/**/*.txt")) == ["a.txt", "b.txt", "sub/d.txt"]


def test_a_wildcard_leaves_out_folders_and_hidden_files(folder):
    named(folder, "a", "._a", ".DS_Store", "sub/b", ".git/c")
    assert list(jr.read_text(f"{folder}/*")) == ["a"]
    assert list(jr.read_text(f"{folder}/**/*")) == ["a", "sub/b"]
    assert list(jr.read_text(f"{folder}/.D*")) == [".DS_Store"]


def test_a_path_that_exists_is_taken_literally(folder):
    named(folder, "a[1].txt", "a1.txt")
    assert list(jr.read_text(f"{folder}/a[1].txt")) == ["a[1].txt"]
    assert list(jr.list_files(f"{folder}/*").flat_map(jr.read_text)) == ["a1.txt", "a[1].txt"]


def test_no_match_and_a_folder_are_errors_that_show_the_pattern(folder):
    named(folder, "sub/a")
    with pytest.raises(FileNotFoundError, match=r"read_text: no file matches '.*/\*\.txt'"):
        jr.read_text([f"{folder}/sub/a", f"{folder}/*.txt"])
    with pytest.raises(IsADirectoryError, match=r"list_files: .* such as '.*/sub/\*'"):
        jr.list_files(f"{folder}/sub")


@pytest.mark.parametrize(
    ("paths", "error"),
    [([], ValueError), (3, TypeError), (None, TypeError), (b"a", TypeError), ("", OSError)],
)
def test_what_names_no_file_is_refused(paths, error):
    with pytest.raises(error, match=r"read_text: "):
        jr.read_text(paths)


def test_an_endless_dataset_of_paths_is_refused_at_once(tmp_path):
    named(tmp_path, "a")
    with pytest.raises(TypeError, match=r"flat_map or interleave"):
        jr.read_text(jr.list_files(tmp_path / "a").repeat())


def test_odd_local_names_and_a_change_of_folder(tmp_path, monkeypatch):
    (odd := tmp_path / "run[1]").mkdir()
    (odd / "a::b é.txt").write_text("x")
    monkeypatch.chdir(odd)
    datasets = [jr.read_text(paths) for paths in ("*.txt", Path("a::b é.txt"), Path().iterdir())]
    datasets.append(jr.list_files("*").flat_map(jr.read_text))
    monkeypatch.chdir(tmp_path)
    assert listed(datasets) == [["x"]] * 4


def test_links_to_files_and_folders_are_followed(tmp_path):
    named(tmp_path, "store/blob", "data/real/a.txt")
    (tmp_path / "store/b.txt").symlink_to(tmp_path / "store/blob")
    (tmp_path / "data/linked").symlink_to(tmp_path / "store")
    assert list(jr.read_text(tmp_path / "data/*/*.txt")) == ["store/blob", "data/real/a.txt"]


def test_a_pipe_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match=r"pipe is not a file of a known size"):
        jr.read_text(tmp_path / "pipe")


def test_no_member_of_an_archive_is_passed_over(tmp_path):
    for path, names in (("one.zip", "a"), ("two.zip", "ab")):
        with zipfile.ZipFile(tmp_path / path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name in names:
                archive.writestr(name, f"in {name}")
    assert list(jr.read_text(tmp_path / "one.zip")) == ["in a"]
    with pytest.raises(ValueError, match=r"2 members, which 'zip://\*::"):
        list(jr.read_text(tmp_path / "two.zip"))
    members = f"zip://*::{tmp_path}/two.zip"
    assert list(jr.read_text(members)) == ["in a", "in b"]
    assert list(jr.list_files(members).flat_map(jr.read_text)) == ["in a", "in b"]


@pytest.mark.parametrize(("suffix", "remedy"), [("lz4", "install lz4"), ("zst", "built with zstd")])
def test_a_file_whose_codec_is_missing_is_not_read_as_plain(tmp_path, monkeypatch, suffix, remedy):
    monkeypatch.delitem(fsspec.compression.compr, "lz4", raising=False)
    monkeypatch.delitem(fsspec.utils.compressions, suffix, raising=False)
    monkeypatch.setitem(sys.modules, "compression.zstd", None)
    with pytest.raises(ImportError, match=rf"a\.{suffix} is compressed.* {remedy}"):
        list(jr.read_fixed_length(write(tmp_path / f"a.{suffix}", b"abc"), 1))


def test_a_cut_zstd_file_is_an_error(tmp_path):
    data = pytest.importorskip("compression.zstd").compress(b"a\nb\n")
    assert list(jr.read_text(write(tmp_path / "a.zst", data * 2))) == ["a", "b"] * 2
    with pytest.raises(ValueError, match=r"a\.zst cannot be read as zstd"):
        list(jr.read_text(write(tmp_path / "a.zst", data + data[:-2])))


def test_list_files_is_indexed_and_fingerprints_sizes(tmp_path):
    named(tmp_path, "a", "b", "c")
    files = jr.list_files(tmp_path / "*")
    assert (len(files), files[1]) == (3, str(tmp_path / "b"))
    assert files.element_spec == jr.Spec((), object)
    state = state_after(files, 1)
    write(tmp_path / "b", b"longer")
    with pytest.raises(ValueError, match=r"another pipeline, which has list_files"):
        restored(jr.list_files(tmp_path / "*"), state)


class Bucket(AbstractFileSystem):
    """Keeps its listing, as the drivers of object stores do."""

    protocol = "bucket"
    objects = {}  # noqa: RUF012

    def ls(self, path, detail=True, **_):
        if "b" not in self.dircache:
            self.dircache["b"] = [
                {"name": name, "size": len(data), "type": "file"}
                for name, data in self.objects.items()
            ]
        return self.dircache["b"] if path == "b" else []

    def invalidate_cache(self, path=None):
        self.dircache.clear()

    def _open(self, path, mode="rb", **options):
        file = fsspec.spec.AbstractBufferedFile(self, path, mode, **options)
        file.cache.fetcher = lambda start, stop: self.objects[path][start:stop]
        return file


def test_a_drivers_cache_hides_no_new_or_changed_file():
    fsspec.register_implementation("bucket", Bucket, clobber=True)
    Bucket.objects = {"b/1": b"one"}
    before = jr.read_text("bucket://b/*")
    assert list(before) == ["one"]
    Bucket.objects = {"b/1": b"uno\n1", "b/2": b"two"}
    with pytest.raises(ValueError, match=r"bucket://b/1 no longer has the 3 bytes"):
        list(before)
    Bucket.objects["b/3"] = b"three"
    assert list(jr.read_text("bucket://b/*")) == ["uno", "1", "two", "three"]


def test_libraries_are_imported_on_use_and_a_missing_one_names_its_extra():
    output = run_python("""
        import sys
        print(sorted({"fsspec", "numba", "pyarrow"} & set(sys.modules)))
        sys.modules.update(fsspec=None, numba=None, pyarrow=None)
        parse = lambda _: jr.range(1).parse_example({})
        for read in (jr.list_files, jr.read_text, jr.read_tfrecord, parse, jr.read_parquet):
            try:
                read("a")
            except ImportError as error:
                print(str(error).split('"')[1])
    """)
    assert output.split() == ["[]", "files", "files", "tfrecord", "tfrecord", "parquet"]
