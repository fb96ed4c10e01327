import bz2
import gzip
import io
import lzma

import pytest
from file_helpers import small_reads, write
from helpers import block_sizes, until_error
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxrebatch as jr
from jaxrebatch.io import text
from jaxrebatch.stages.stage import Share

LINES = ["Zoë, Köln", "", "  “quoted”\t", "last"]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("ends_in_one", [False, True])
@pytest.mark.parametrize(
    ("saved", "mark", "encoding"),
    [
        ("utf-8", "", "utf-8-sig"),
        ("utf-8", "\ufeff", "utf-8-sig"),
        ("utf-8", "\ufeff", "UTF8"),
        ("utf-16-le", "\ufeff", "utf-16"),
        ("utf-16-be", "\ufeff", "utf-16"),
        ("utf-16-le", "\ufeff", "utf-16-le"),
        ("utf-16-be", "", "utf-16-be"),
        ("utf-32-be", "\ufeff", "utf-32"),
        ("cp1252", "", "windows-1252"),
        ("gb18030", "\ufeff", "gb18030"),
    ],
)
def test_every_way_to_save_gives_the_same_lines(
    tmp_path, newline, ends_in_one, saved, mark, encoding
):
    data = (mark + newline.join(LINES) + newline * ends_in_one).encode(saved)
    with small_reads(3), block_sizes(1):
        assert list(jr.read_text(write(tmp_path / "a", data), encoding=encoding)) == LINES


@pytest.mark.parametrize(("suffix", "codec"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compressed_files_of_several_streams(tmp_path, suffix, codec):
    data = codec.compress(b"\xef\xbb\xbfa\r\nb") + codec.compress(b"c\r\nd")
    assert list(jr.read_text(write(tmp_path / f"a.{suffix}", data))) == ["a", "bc", "d"]


def test_other_separators_end_no_line(tmp_path):
    line = "a\u2028b\u2029c\x0cd\x0be\x85f\x1cg\ufeff\x00"
    assert list(jr.read_text(write(tmp_path / "a", f"{line}\n{line}".encode()))) == [line] * 2


@pytest.mark.parametrize(("data", "lines"), [(b"", []), (b"\xef\xbb\xbf", []), (b"\n", [""])])
def test_files_with_next_to_nothing(tmp_path, data, lines):
    assert list(jr.read_text(write(tmp_path / "a", data))) == lines


def test_lines_are_skipped_in_each_file(tmp_path):
    for name, data in {"a": b"t\nh\n1\n", "b": b"t", "c": b"t\r\nh\r\n2"}.items():
        write(tmp_path / name, data)
    assert list(jr.read_text(tmp_path / "*", skip_lines=2)) == ["1", "2"]


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.text("\n\r\u0a00\u0d0aé😀a", max_size=20),
    st.sampled_from(["utf-8-sig", "utf-16", "utf-16-be", "utf-32"]),
    st.integers(0, 2),
    st.integers(1, 9),
    st.integers(1, 5),
)
def test_the_lines_of_all_parts_are_those_of_python(content, encoding, skipped, size, lanes):
    data = content.encode(encoding)
    expected = [line.removesuffix("\n") for line in io.TextIOWrapper(io.BytesIO(data), encoding)]
    path = write("memory://generated.txt", data)
    plan = jr.read_text(path, skip_lines=skipped, encoding=encoding).plan
    with small_reads(size):
        parts = [plan.divided(Share(i, lanes), whole_files=False) for i in range(lanes)]
        assert [line for part in parts for line in jr.Dataset(part)] == expected[skipped:]


def test_undecodable_bytes_name_the_file_the_line_and_the_remedy(tmp_path):
    path = write(tmp_path / "old.csv", "title\nname\nZoë\nAl".encode("cp1252"))
    lines, error = until_error(jr.read_text(path, skip_lines=1))
    assert lines == ["name"]
    assert str(error).startswith(f"read_text: {path} is not utf-8 at line 3, offset 13")
    assert "encoding=" in str(error)
    assert list(jr.read_text(path, skip_lines=1, encoding="cp1252")) == ["name", "Zoë", "Al"]


@pytest.mark.parametrize("skipped", [0, 1, 5])
@pytest.mark.parametrize("saved", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_wide_text_is_never_taken_for_utf8(tmp_path, saved, skipped):
    path = write(tmp_path / "sheet.txt", "a\tb\r\n1\t2\r\n".encode(saved))
    lines, error = until_error(jr.read_text(path, skip_lines=skipped))
    assert lines == [] and "sheet.txt" in str(error) and "encoding=" in str(error)


@pytest.mark.parametrize(
    ("data", "encoding"),
    [
        (b"ab\n\xc3", "utf-8"),
        (b"ab", "utf-16"),
        (b"a\0b", "utf-16-le"),
        (gzip.compress(b"a", mtime=0), "utf-8"),
    ],
)
def test_a_cut_character_or_a_wrong_encoding_is_an_error(tmp_path, data, encoding):
    with pytest.raises(ValueError, match=r"a\.txt .* encoding="):
        list(jr.read_text(write(tmp_path / "a.txt", data), encoding=encoding))


def test_a_cut_gzip_file_gives_only_whole_lines_and_then_an_error(tmp_path):
    lines = [f"line {n}" for n in range(12)]
    data = gzip.compress("\n".join(lines).encode() + b"\n")
    for size in range(len(data)):
        found, error = until_error(jr.read_text(write(tmp_path / "a.gz", data[:size])))
        assert found == lines[: len(found)] and "a.gz cannot be read as gzip" in str(error)
    assert found == lines


def test_a_line_may_be_longer_than_any_read_but_not_past_the_limit(tmp_path, monkeypatch):
    dataset = jr.read_text(write(tmp_path / "a", b"a\n" + b"b" * 5_000_000 + b"\nc"))
    assert list(map(len, dataset)) == [1, 5_000_000, 1]
    monkeypatch.setattr(text, "MAX_RECORD_BYTES", 100_000)
    lines, error = until_error(dataset)
    assert lines == ["a"] and "offset 2 " in str(error) and "past the limit" in str(error)


@pytest.mark.parametrize(
    "arguments",
    [{"encoding": x} for x in ("klingon", None, "base64", "utf-7", "iso-2022-jp")]
    + [{"skip_lines": -1}],
)
def test_bad_arguments_are_refused_when_building(tmp_path, arguments):
    with pytest.raises(ValueError, match=f"read_text: {next(iter(arguments))}"):
        jr.read_text(write(tmp_path / "a", b""), **arguments)
