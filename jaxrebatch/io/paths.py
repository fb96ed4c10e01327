"""From the paths and patterns that users give to files, through fsspec."""

import dataclasses
import glob
import io
import os
import pathlib
import posixpath
from collections.abc import Iterable, Iterator, Sequence, Set
from typing import Any, final

import numpy as np

from jaxrebatch.elements import arrays
from jaxrebatch.elements.arrays import Array, Index
from jaxrebatch.elements.encoding import digest
from jaxrebatch.extras import require
from jaxrebatch.stages.stage import Verbatim

type Path = str | os.PathLike[str]
type Paths = Path | Iterable[Path]

# fsspec knows the first two only once their libraries are installed, and would read them as plain.
_OPTIONAL_CODECS = {".zst": "zstd", ".lz4": "lz4", ".zlib": "zlib", ".zz": "zlib"}


@final
@dataclasses.dataclass(frozen=True, slots=True)
class File:
    """A file as it was when the dataset was built."""

    url: str  # What names it in errors, and finds it again.
    filesystem: Any
    path: str
    size: int
    compression: str | None

    @property
    def is_local(self) -> bool:
        return _is(self.filesystem, "local", "LocalFileSystem")

    def check_unchanged(self) -> None:
        self.filesystem.invalidate_cache(self.path)
        if self.filesystem.size(self.path) != self.size:
            raise self.changed()

    def changed(self) -> ValueError:
        return ValueError(
            f"{self.url} no longer has the {self.size} bytes that it had when the dataset was "
            "built. Finish writing the file, then build the dataset again."
        )

    def open(self, *, read_ahead: bool = True) -> Any:
        """The stored bytes, as a file object with a position of its own."""
        self.check_unchanged()
        if _is(self.filesystem, "memory", "MemoryFileSystem"):
            # It hands one object to all who open a file. This shares the bytes, not the position.
            return io.BytesIO(self.filesystem.cat_file(self.path))
        options = {} if read_ahead else {"cache_type": "none"}
        return self.filesystem.open(self.path, "rb", **options)

    def read_ranges(self, starts: Index, sizes: Index) -> Array:
        """The stored bytes in these ranges, back to back."""
        bounds = arrays.offsets_of(sizes).tolist()
        if self.is_local and hasattr(os, "preadv"):
            data = arrays.empty((bounds[-1],), np.uint8)
            # A memory map is quicker, but a failed read of one kills the process without a message.
            with self.open() as handle:
                descriptor, view = handle.fileno(), data.data
                ranges = zip(bounds, bounds[1:], starts.tolist(), strict=False)
                count = sum([os.preadv(descriptor, (view[a:b],), start) for a, b, start in ranges])
        else:  # A remote store fetches them all at once.
            self.check_unchanged()
            paths, stops = [self.path] * len(starts), starts + sizes
            parts = self.filesystem.cat_ranges(paths, starts.tolist(), stops.tolist())
            if failure := next((part for part in parts if isinstance(part, Exception)), None):
                raise failure
            count = len(data := np.frombuffer(bytearray().join(parts), np.uint8))
        if count != bounds[-1]:
            raise self.changed()
        return data


def find_files(stage: str, paths: Paths) -> tuple[File, ...]:
    """The files of each path or pattern in turn. The matches of one pattern are sorted."""
    is_one = isinstance(paths, str | bytes | os.PathLike) or not isinstance(paths, Iterable)
    given: list[Any] = [paths] if is_one else list(paths)  # type: ignore[arg-type]
    for path in given:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(
                f"{stage}: got a {type(path).__name__} as a path. Give a str, a Path, a glob or a "
                "list of them."
            )
    if not given:
        raise ValueError(f"{stage}: the list of paths is empty. Give at least one.")
    patterns = [str(os.fspath(path)) for path in given]
    if isinstance(paths, Set):  # Its order differs between processes.
        patterns.sort()
    return tuple(file for pattern in patterns for file in _files_of(stage, pattern))


def describe(files: Sequence[File]) -> Verbatim:
    """The names and sizes of `files` in a few words, which do not depend on their folders."""
    names = [posixpath.basename(file.path) for file in files]
    sizes = [file.size for file in files]
    shown = ", ".join(names if len(names) <= 2 else [names[0], f"{len(names) - 2} more", names[-1]])
    return Verbatim(f"<{shown}; {sum(sizes)} bytes; {digest([names, sizes])}>")


def _is(filesystem: Any, module: str, name: str) -> bool:
    return isinstance(
        filesystem, getattr(require(f"fsspec.implementations.{module}", "files"), name)
    )


def _files_of(stage: str, pattern: str) -> list[File]:
    fsspec = require("fsspec", "files")
    if os.path.exists(pattern):  # Its name may hold what fsspec takes for syntax.
        filesystem, path = fsspec.filesystem("file"), _absolute(pattern)
    else:
        filesystem, path = fsspec.core.url_to_fs(pattern)
    is_local = _is(filesystem, "local", "LocalFileSystem")
    filesystem.invalidate_cache()
    if pattern and filesystem.exists(path):
        found = {path: filesystem.info(path)}
        if found[path]["type"] == "directory":
            raise IsADirectoryError(
                f"{stage}: {pattern!r} is a folder. Give a pattern for its files, such as "
                f"{pattern.rstrip('/') + '/*'!r}."
            )
    else:
        found = _local_matches(filesystem, pattern) if is_local else _matches(filesystem, path)

    def files() -> Iterator[File]:
        for name, info in sorted(found.items()):
            if info["type"] == "directory":
                continue
            url = name if is_local else _url(filesystem, pattern, path, name)
            if info["type"] != "file" or info["size"] is None:
                raise ValueError(
                    f"{stage}: {url} is not a file of a known size, so it cannot be resumed. Copy "
                    "it to a file, or use from_generator."
                )
            optional = _OPTIONAL_CODECS.get(posixpath.splitext(name)[1])
            compression = fsspec.utils.infer_compression(name) or optional
            yield File(url, filesystem, name, info["size"], compression)

    if not (matches := list(files())):
        where = "" if not is_local or os.path.isabs(pattern) else f" in {os.getcwd()}"
        raise FileNotFoundError(f"{stage}: no file matches {pattern!r}{where}. Check the path.")
    return matches


def _local_matches(filesystem: Any, pattern: str) -> dict[str, Any]:
    # The glob of fsspec would pass over linked folders, and take the current folder for a pattern.
    if "://" in pattern:
        pattern = filesystem._strip_protocol(pattern)
    names = glob.glob(os.path.expanduser(pattern), recursive=True)
    return {info["name"]: info for info in map(filesystem.info, map(_absolute, names))}


def _absolute(path: str) -> str:
    return pathlib.Path(path).absolute().as_posix()


def _matches(filesystem: Any, pattern: str) -> dict[str, Any]:
    def hidden_parts(path: str) -> int:
        return sum(part.startswith(".") for part in path.split("/"))

    # As in a shell, a wildcard does not match the dot that hides a file.
    found = filesystem.glob(pattern, detail=True)
    return {
        name: info for name, info in found.items() if hidden_parts(name) <= hidden_parts(pattern)
    }


def _url(filesystem: Any, pattern: str, path: str, name: str) -> str:
    """The URL of the match `name`. It keeps the host of `pattern`, and any chained protocols."""
    before, found, after = pattern.partition(path)
    return before + name + after if found else str(filesystem.unstrip_protocol(name))
