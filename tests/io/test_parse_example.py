import math
import random
import struct

import jax.numpy as jnp
import laws
import numpy as np
import pytest
from file_helpers import framed, write
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory, text_format
from helpers import listed, notes, plain, restored, state_after, until_error

import jaxrebatch as jr
from jaxrebatch.io import wire

# A map is a list of entries on the wire. As a list, it keeps entries that have unknown fields.
SCHEMA = """
name: "example.proto"
message_type { name: "Bytes" field { name: "value" number: 1 label: 3 type: TYPE_BYTES } }
message_type { name: "Floats" field { name: "value" number: 1 label: 3 type: TYPE_FLOAT } }
message_type { name: "Integers" field { name: "value" number: 1 label: 3 type: TYPE_INT64 } }
message_type {
  name: "Feature" oneof_decl { name: "kind" }
  field { name: "bytes" number: 1 type_name: "Bytes" oneof_index: 0 }
  field { name: "float32" number: 2 type_name: "Floats" oneof_index: 0 }
  field { name: "int64" number: 3 type_name: "Integers" oneof_index: 0 }
}
message_type {
  name: "Entry"
  field { name: "key" number: 1 type: TYPE_BYTES }
  field { name: "value" number: 2 type_name: "Feature" }
}
message_type { name: "Features" field { name: "entry" number: 1 label: 3 type_name: "Entry" } }
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
syntax: "proto3"
"""
POOL = descriptor_pool.DescriptorPool()
POOL.Add(text_format.Parse(SCHEMA, descriptor_pb2.FileDescriptorProto()))
Example = message_factory.GetMessageClass(POOL.FindMessageTypeByName("Example"))
KINDS = {bytes: "bytes", float: "float32", int: "int64"}


def example(**features):
    record = Example()
    for name, values in features.items():
        feature = record.features.entry.add(key=name.encode()).value
        if values:
            getattr(feature, KINDS[type(values[0])]).value.extend(values)
    return record.SerializeToString()


def parsed(records, features, **arguments):
    return jr.from_elements(records).parse_example(features, **arguments)


RECORDS = [
    example(
        label=[-n], box=[n + 0.5, 1.0, 2.0, 3.0], ids=[*range(n % 4)], name=[b"%d\0" % n], other=[1]
    )
    for n in range(11)
]
FEATURES = {
    "label": jr.Spec((), np.int64),
    "box": jr.Spec((2, 2), np.float32),
    "ids": jr.Spec((None,), np.int32),
    "name": jr.Spec((), bytes),
}
ROWS = [
    {"label": -n, "box": [[n + 0.5, 1], [2, 3]], "ids": [*range(n % 4)], "name": b"%d\0" % n}
    for n in range(11)
]


def test_it_is_the_same_before_and_after_batch(tmp_path):
    records = jr.read_tfrecord(write(tmp_path / "a", framed(RECORDS)))
    assert listed(records.parse_example(FEATURES)) == ROWS
    for source in (records, jr.from_elements(RECORDS)):
        before, after = (
            source.parse_example(FEATURES).batch(4),
            source.batch(4).parse_example(FEATURES),
        )
        assert listed(before) == listed(after) and listed(after.unbatch()) == ROWS
        assert before.element_spec == after.element_spec
    batch = next(iter(after))
    assert isinstance(batch["ids"], jr.Ragged) and batch["ids"].dtype == np.int32
    assert 'policy "rows"' in after.distribute().explain()


def test_the_spec_is_known_without_a_record():
    assert parsed([], FEATURES).element_spec == FEATURES | {
        "ids": jr.Spec((None,), np.int32, ragged=True),
        "name": jr.Spec((), object),
    }


def test_an_empty_batch_is_parsed():
    batches = jr.from_elements(RECORDS[:2]).batch(2).rebatch([2, 0]).parse_example(FEATURES)
    assert [batch["box"].shape for batch in batches] == [(2, 2, 2), (0, 2, 2)]


@pytest.mark.parametrize("law", laws.ALL[1:])
@pytest.mark.parametrize("batched", [False, True])
def test_laws(tmp_path, law, batched):
    records = jr.read_tfrecord(write(tmp_path / "a", framed(RECORDS)))
    numbers = {name: spec for name, spec in FEATURES.items() if name != "name"}
    law(lambda _: (records.batch(3) if batched else records).parse_example(numbers))


@pytest.mark.parametrize(
    ("values", "spec", "expected"),
    [
        ([-(2**63), 2**63 - 1], jr.Spec((2,), np.int64), [-(2**63), 2**63 - 1]),
        ([-1], jr.Spec((), np.uint64), 2**64 - 1),
        ([0, 1], jr.Spec((2,), bool), [False, True]),
        ([1.5, math.inf], jr.Spec((2,), jnp.bfloat16), [1.5, math.inf]),
        ([0.25], jr.Spec((1,), np.float64), [0.25]),
        (["é".encode(), b""], jr.Spec((None,), str), ["é", ""]),
        ([1, 2, 3, 4], jr.Spec((None, 2), np.uint8), [[1, 2], [3, 4]]),
        ([], jr.Spec((None,), bytes), []),
    ],
)
def test_dtypes_and_shapes(values, spec, expected):
    dataset = parsed([example(**{"a/b": values})], {"a/b": spec})
    assert plain(dataset[0]) == {"a/b": expected}
    assert dataset[0]["a/b"].dtype == dataset.element_spec["a/b"].dtype


def test_defaults_stand_in_for_missing_features_only():
    defaults = {"label": 7, "box": 0.5, "ids": [8, 9], "name": b"?\0"}
    filled = defaults | {"box": [[0.5, 0.5], [0.5, 0.5]]}
    dataset = parsed([b"", RECORDS[2], example(ids=[], label=[])], FEATURES, defaults=defaults)
    assert listed(dataset.batch(3).unbatch()) == [filled, ROWS[2], filled | {"ids": []}]


@pytest.mark.parametrize(
    ("bad", "spec", "words"),
    [
        (example(y=[1]), jr.Spec((), int), 'lacks feature "x".*defaults='),
        (example(y=[1]), jr.Spec((None,), int), 'lacks feature "x"'),
        (example(x=[1.0]), jr.Spec((), int), 'feature "x".*float_list.*np.float32'),
        (example(x=[b"1"]), jr.Spec((None,), int), 'feature "x".*bytes_list'),
        (example(x=[1, 2]), jr.Spec((), int), r'feature "x".*holds 2 values.*\(None,\)'),
        (example(x=[2**31]), jr.Spec((), np.int32), 'feature "x" holds 2147483648'),
        (example(x=[2]), jr.Spec((), bool), 'feature "x" holds 2,'),
        (example(x=[1])[:-1], jr.Spec((), int), "not a well-formed"),
        ("text", jr.Spec((), int), "got str"),
    ],
)
def test_a_bad_record_is_named_after_those_before_it(bad, spec, words):
    records = jr.from_arrays(np.array([example(x=[1])] * 6 + [bad, example(x=[1])], object))
    for dataset, count, place in [
        (records.parse_example({"x": spec}), 6, "element 6"),
        (records.batch(4).parse_example({"x": spec}), 1, "element 1, row 2"),
    ]:
        elements, error = until_error(dataset)
        assert len(elements) == count and place in notes(error)
        with pytest.raises(type(error), match=f"parse_example: .*{words}"):
            raise error


@pytest.mark.parametrize(
    ("values", "spec", "words"),
    [
        ([1e10], jr.Spec((), np.float16), "does not fit in float16"),
        ([b"\xff"], jr.Spec((), str), "not UTF-8"),
        ([1, 2, 3], jr.Spec((None, 2), int), "holds 3 values"),
    ],
)
def test_values_are_never_changed_to_fit(values, spec, words):
    with pytest.raises((ValueError, OverflowError), match=f'feature "x" .*{words}'):
        parsed([example(x=values)], {"x": spec})[0]


@pytest.mark.parametrize(
    ("features", "defaults"),
    [
        ({}, None),
        (["x"], None),
        ({"x": np.int64}, None),
        ({"x": jr.Spec((2, None), int)}, None),
        ({"x": jr.Spec(None, int)}, None),
        ({"x": jr.Spec((), None)}, None),
        ({"x": jr.Spec((), complex)}, None),
        ({"x": jr.Spec((), int)}, {"y": 1}),
        ({"x": jr.Spec((), int)}, {"x": 0.5}),
        ({"x": jr.Spec((), int)}, {"x": "1"}),
        ({"x": jr.Spec((), np.uint8)}, {"x": -1}),
        ({"x": jr.Spec((2,), int)}, {"x": [1, 2, 3]}),
        ({"x": jr.Spec((None,), int)}, {"x": 0}),
        ({"x": jr.Spec((), bytes)}, {"x": 0}),
    ],
)
def test_bad_arguments_are_refused_when_building(features, defaults):
    with pytest.raises((ValueError, TypeError), match=r"parse_example: "):
        parsed([], features, defaults=defaults)


def test_the_fingerprint_covers_features_and_defaults_but_not_their_order():
    state = state_after(parsed(RECORDS, FEATURES), 10)
    assert listed(restored(parsed(RECORDS, dict(reversed(FEATURES.items()))), state)) == ROWS[10:]
    for other in (
        parsed(RECORDS, FEATURES | {"label": jr.Spec((), np.int32)}),
        parsed(RECORDS, FEATURES, defaults={"label": 0}),
    ):
        with pytest.raises(ValueError, match=r"another pipeline"):
            restored(other, state)


NAMES = [b"", b"a", b"b", b"ab", "é".encode(), b"long" * 40]


def varint(number, padding=0):
    number %= 2**64
    septets = [number >> shift & 127 for shift in range(0, max(number.bit_length(), 1), 7)]
    septets += [0] * min(padding, 10 - len(septets))
    return bytes(septet | 128 for septet in septets[:-1]) + bytes(septets[-1:])


def generated(rng):
    """A valid record that uses every freedom of the wire format."""

    def sized(number, payload):
        return varint(number << 3 | 2) + varint(len(payload), rng.random() < 0.1) + payload

    def unknown():
        tag = rng.choice([4, 15, 16, 2**29 - 1]) << 3
        return rng.choice(
            [
                varint(tag) + varint(rng.getrandbits(64)),
                varint(tag | 1) + rng.randbytes(8),
                varint(tag | 5) + rng.randbytes(4),
                sized(tag >> 3, rng.randbytes(3)),
                varint(tag | 3) + b"\x0b" + sized(1, b"x") + b"\x0c" + varint(tag | 4),
            ]
        )

    def some(make, counts=(0, 1, 1, 1, 2)):
        fields = [make() for _ in range(rng.choice(counts))] + [unknown()] * (rng.random() < 0.1)
        return b"".join(rng.sample(fields, len(fields)))

    def values(kind):
        if kind == 1:
            return sized(1, rng.randbytes(rng.choice([0, 2, 130])))
        items = [
            struct.pack("<f", rng.uniform(-9, 9))
            if kind == 2
            else varint(
                rng.choice([1, -1]) * rng.getrandbits(rng.choice([3, 20, 63])), rng.randrange(2)
            )
            for _ in range(rng.randrange(4))
        ]
        tag = b"\x0d" if kind == 2 else b"\x08"
        return rng.choice([sized(1, b"".join(items)), b"".join(tag + item for item in items)])

    def one_list():
        kind = rng.randint(1, 3)
        return sized(kind, some(lambda: values(kind)))

    def entry():
        fields = [some(lambda: sized(1, rng.choice(NAMES))), some(lambda: sized(2, some(one_list)))]
        return sized(1, b"".join(rng.sample(fields, 2)))

    return some(lambda: sized(1, some(entry, range(5))))


def by_protobuf(record):
    """Maps each key to its kind and values."""
    features = {entry.key: entry.value for entry in Example.FromString(record).features.entry}
    kinds = {key: feature.WhichOneof("kind") for key, feature in features.items()}
    return {
        k: (kind, list(getattr(features[k], kind).value) if kind else [])
        for k, kind in kinds.items()
    }


def test_generated_records_equal_the_protobuf_package():
    rng = random.Random(0)
    records = [generated(rng) for _ in range(1500)]
    expected = list(map(by_protobuf, records))
    for name in NAMES:
        for kind in KINDS.values():
            pairs = zip(records, (row.get(name, (None, [])) for row in expected), strict=True)
            fitting = [(record, values) for record, (own, values) in pairs if own in (kind, None)]
            key = name.decode()
            dataset = parsed(
                [r for r, _ in fitting], {key: jr.Spec((None,), kind)}, defaults={key: []}
            )
            (batch,) = dataset.batch(len(fitting))
            assert batch[key].to_list() == [values for _, values in fitting]
            assert len(batch[key].values) > 20


def mutated(record, rng):
    at, byte = rng.randrange(len(record)), rng.choice([rng.randbytes(1), b"\xff", b"\0", b"\x0a"])
    head, tail = record[:at], record[at + 1 :]
    return rng.choice(
        [head + byte + tail, head + byte + tail, head + byte + record[at:], head + tail, head]
    )


def by_the_decoder(record, decode):
    """As `by_protobuf`, or None for a malformed record."""
    names = sorted(NAMES, key=lambda name: (len(name), name))
    tape, found = np.empty(len(record), np.int64), np.full((len(names), 3, 1), wire.MISSING)
    arguments = np.frombuffer(b"".join(names), np.uint8), np.cumsum([0, *map(len, names)])
    if not decode(
        np.frombuffer(record, np.uint8), np.array([0, len(record)]), *arguments, tape, found
    ):
        return None
    features = {}
    for name, (kind, first, count) in zip(names, found[..., 0], strict=True):
        slots = tape[first : first + count]
        if kind == wire.BYTES:
            features[name] = "bytes", [record[start:stop] for start, stop in slots.reshape(-1, 2)]
        elif kind == wire.FLOATS:
            features[name] = "float32", slots.astype(np.uint32).view(np.float32).tolist()
        elif kind != wire.MISSING:
            features[name] = "int64" if kind else None, slots.tolist()
    return features


@pytest.mark.parametrize(("compiled", "count"), [(True, 20_000), (False, 1500)])
def test_mutated_records_equal_the_protobuf_package_or_are_refused(monkeypatch, compiled, count):
    if not compiled:  # As plain Python, a read or write past the end of an array raises.
        for name, function in list(vars(wire).items()):
            if hasattr(function, "py_func"):
                monkeypatch.setattr(wire, name, function.py_func)
    rng = random.Random(1)
    originals = [record for _ in range(400) if (record := generated(rng))]
    refused = 0
    for _ in range(count):
        record = mutated(rng.choice(originals), rng)
        try:
            expected = {key: value for key, value in by_protobuf(record).items() if key in NAMES}
        except message.DecodeError:
            expected, refused = None, refused + 1
        with np.errstate(all="ignore"):
            found = by_the_decoder(record, wire.decode)
        assert repr(found and sorted(found.items())) == repr(
            expected and sorted(expected.items())
        ), record
    assert count / 10 < refused < count * 9 / 10
