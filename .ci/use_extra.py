"""Uses the feature of one extra, in an environment that has no other."""

import sys
from pathlib import Path

import jaxrebatch as jr


def process() -> list:
    return list(jr.range(1).map(lambda n: n + 7, executor="process"))


def files() -> list:
    Path("lines.txt").write_text("7\n")
    return list(jr.read_text("lines.txt").map(int))


def tfrecord() -> list:
    record = "0e00000000000000c5e5693f0a0c0a0a0a016e12051a030a0107beab1b04"  # {n: 7}
    Path("one.tfrecord").write_bytes(bytes.fromhex(record))
    return [
        row["n"] for row in jr.read_tfrecord("one.tfrecord").parse_example({"n": jr.Spec((), int)})
    ]


def parquet() -> list:
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table({"n": [7]}), "one.parquet")
    return [row["n"] for row in jr.read_parquet("one.parquet")]


if __name__ == "__main__":
    found = {use.__name__: use for use in (process, files, tfrecord, parquet)}[sys.argv[1]]()
    assert found == [7], found
    print(f"{sys.argv[1]} works")
