"""Any bytes give a verdict: no code runs, nothing hangs, and nothing blows up."""

import collections
import os
import pickle
import random
import shutil
import zipfile

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

import outlast
from outlast.checkpoints import checksummed
from outlast.verification.readers import pickles, trees
from outlast.verification.readers.files import Damage
from support import foreign
from support.foreign import rezip, said, save, save_dcp, weights
from support.runs import ROOT


def holding(tmp_path, data):
    """A torch.save file and a DCP, each with this pickle at its heart."""
    file = save({}, tmp_path / "a.pt")
    rezip(file, **{"data.pkl": data})
    (tmp_path / "dcp").mkdir()
    (tmp_path / "dcp/.metadata").write_bytes(data)
    return file, tmp_path / "dcp"


def test_a_pickle_that_would_run_code_does_not(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    data = pickle.dumps({"step": 3, "trap": Trap()})
    file, folder = holding(tmp_path, data)
    assert "has a posix.mkdir in trap" in said(outlast.verify(file, step=3, expect={"trap": 1}))
    assert not outlast.verify(folder).good
    assert not (tmp_path / "ran").exists()
    pickle.loads(data)
    assert (tmp_path / "ran").exists()


def doubling(levels, make):
    value = make(0, 0)
    for _ in range(levels):
        value = make(value, value)
    return value


BOMBS = {
    "memo index": (b"\x80\x02}r\xff\xff\xff\xff.", ""),
    "huge length": (b"\x80\x04\x8e" + (2**62).to_bytes(8, "little") + b".", "cut short"),
    "deep tuples": (b"\x80\x02N" + b"\x85" * 100_000 + b".", "nested past the limit"),
    "deep marks": (b"(" * 100_000, "nested past the limit"),
    "deep key": (b"\x80\x02}N" + b"\x85" * 100_000 + b"Ns.", ""),
    "doubling key": (b"\x80\x02}N" + b"2\x86" * 90 + b"Ns.", ""),
    "doubling values": (pickle.dumps(doubling(90, lambda a, b: {"a": a, "a.a": b})), ""),
    "cycle": (b"\x80\x02}q\x00U\x01ah\x00s.", ""),
    "own state": (b"\x80\x02ca\nb\n)Rq\x00h\x00b.", ""),
    "huge integer": (pickle.dumps({"step": 1 << 10**6, 1 << 10**6: 0}), ""),
    "long decimal": (b"L" + b"9" * 10**6 + b"\n.", "malformed"),
    "colliding keys": (
        b"\x80\x02}("
        + b"".join(
            b"\x8a\x0c" + (n * (2**61 - 1)).to_bytes(12, "little") + b"N" for n in range(30_000)
        )
        + b"u.",
        "",
    ),
}


@pytest.mark.parametrize("name", BOMBS)
def test_pickle_bombs_are_defused(tmp_path, name):
    data, refusal = BOMBS[name]
    file, folder = holding(tmp_path, data)
    result = outlast.verify(file)
    assert result.good == (not refusal)
    assert refusal in said(result)
    key = "a." * 80 + "b"
    assert not outlast.verify(file, require=[key], expect={key: 1, "a": 1}).good
    assert outlast.verify(folder).exit_code == 1


def test_metadata_past_the_size_limit_is_refused_unread(tmp_path):
    with (tmp_path / ".metadata").open("wb") as file:
        file.truncate(2**40)
    assert "past the limit of 256 MiB" in said(outlast.verify(tmp_path))
    with (tmp_path / "a.safetensors").open("wb") as file:
        file.write((2**39).to_bytes(8, "little"))
        file.truncate(2**40)
    assert "past the limit" in said(outlast.verify(tmp_path / "a.safetensors"))


def test_too_many_opcodes_are_refused_long_before_the_last(monkeypatch):
    monkeypatch.setattr(pickles, "MAX_OPCODES", 10_000)
    monkeypatch.setattr(pickles, "_STRETCH_OPCODES", 400)
    read = []
    with pytest.raises(Damage, match="past the limit of 10,000 opcodes"):
        pickles.load(b"N" + b"Q" * 11_000 + b".", read.append)
    assert len(read) < 400
    assert pickles.load(b"N" + b"Q" * 9_000 + b".", read.append) is None


def test_chunks_shared_through_the_memo_do_not_multiply(tmp_path):
    path = save_dcp(weights(), tmp_path) / ".metadata"
    metadata = pickle.loads(path.read_bytes())
    tensor = metadata.state_dict_metadata["head"]
    tensor.chunks *= 30_000
    metadata.state_dict_metadata = {f"t{n}": tensor for n in range(30_000)}
    path.write_bytes(pickle.dumps(metadata))
    result = outlast.verify(tmp_path)
    assert "more chunks than it has room for" in said(result)
    assert len(result.problems) < 200


def test_zip_members_that_share_their_bytes_are_refused(tmp_path):
    file = save(weights(), tmp_path / "a.pt")
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("a/twin", b"")
        twin, original = archive.getinfo("a/twin"), archive.getinfo("a/data/0")
        for field in ("header_offset", "compress_size", "file_size", "CRC"):
            setattr(twin, field, getattr(original, field))
    assert "damaged zip directory" in said(outlast.verify(file))


def test_a_zip_member_without_a_name_is_damage(tmp_path):
    data = (file := save(weights(), tmp_path / "a.pt")).read_bytes()
    file.write_bytes(b"\0/byteorder".join(data.rsplit(b"a/byteorder", 1)))
    assert "zip header" in said(outlast.verify(file))


plain_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.dictionaries(st.text() | st.integers(-(2**62), 2**62), inner)
    ),
    max_leaves=12,
)


@given(plain_values, st.integers(0, 5))
def test_plain_values_read_as_python_reads_them(value, protocol):
    assert pickles.load(pickle.dumps(value, protocol)) == value


@pytest.mark.parametrize("protocol", range(2, 6))
def test_objects_read_as_their_items_or_attributes(protocol):
    with foreign.foreign_class("absent.module", "Thing", ["step"]) as kind:
        value = collections.OrderedDict(
            a=kind(collections.deque([1, 2])), b=collections.Counter("xx")
        )
        tree = pickles.load(pickle.dumps(value, protocol))
    assert (trees.find(tree, "a.step.1"), trees.find(tree, "b.x")) == (2, 2)


def test_random_opcodes_give_a_value_or_damage():
    rng, outcomes = random.Random(0), collections.Counter()
    opcodes = [v for k, v in vars(pickle).items() if k.isupper() and type(v) is bytes]
    words = [
        *opcodes,
        b"ca\nb\n",
        b"K\x01",
        b"U\x01a",
        b"q\x00",
        b"h\x00",
        b"1\n",
        b"ca\nb\n)R",
    ] * 2
    words += [b"}", b"]", b"(", b")", b"N", b"2", b"ca\nb\n)R"] * 20
    for _ in range(20_000):
        try:
            tree = pickles.load(b"".join(rng.choices(words, k=rng.randint(1, 9))) + b".")
        except Damage:
            outcomes["damage"] += 1
        else:
            outcomes["value"] += bool(trees.show(trees.find(tree, "0.a")))
    assert min(outcomes["damage"], outcomes["value"]) > 1000


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 6])):
        at, span = rng.randrange(len(data) or 1), rng.choice([1, 1, 1, 2, 4, 8, 50])
        other = rng.randrange(len(data) or 1)
        choices = [
            rng.randbytes(span),
            b"\xff" * span,
            bytes(span),
            data[other : other + span],
            b"",
        ]
        data[at : at + span] = rng.choice([*choices, b"9" * span])
    return bytes(data[: rng.choice([None] * 9 + [rng.randrange(len(data) + 1)])])


def layouts(root):
    (root / "safetensors").mkdir()
    safetensors.torch.save_file({"step": torch.tensor(1)}, root / "safetensors/model.safetensors")
    index = '{"weight_map": {"step": "model.safetensors"}}'
    (root / "safetensors/model.safetensors.index.json").write_text(index)
    (root / "safetensors/trainer_state.json").write_text('{"global_step": 1}')
    value = weights() | {"step": torch.tensor(1)}
    save(value, root / "old/a.pt", _use_new_zipfile_serialization=False)
    save(value, root / "zip/a.pt")
    save_dcp(value | {"iteration": 1}, root / "dcp")
    foreign.prime_rl(root / "prime-rl", 1)
    foreign.megatron_torch(root / "megatron", 1)
    foreign.deepspeed(root / "deepspeed", 1)
    shutil.copytree(ROOT / "tests/fixtures/run-v1", root / "outlast")
    return sorted(root.iterdir())


def test_mutated_checkpoints_of_every_format_give_a_verdict(tmp_path):
    rng = random.Random(int(os.environ.get("FUZZ_SEED", 0)))
    for folder in layouts(tmp_path):
        assert outlast.verify(folder).good
        files = sorted(p for p in folder.rglob("*") if p.is_file() and "latest" not in p.name)
        caught = 0
        for _ in range(rounds := int(os.environ.get("FUZZ_ROUNDS", 60))):
            file = rng.choice(files)
            whole = file.read_bytes()
            if file.suffix == ".pt" and whole.startswith(b"PK") and rng.random() < 0.6:
                with zipfile.ZipFile(file) as archive:  # With a CRC that lets it reach the parser.
                    data = archive.read(archive.namelist()[0])
                rezip(file, **{"data.pkl": mutated(data, rng)})
            elif file.suffix == ".json" and folder.name == "outlast" and rng.random() < 0.6:
                body = mutated(whole[whole.index(b'"body":') + 7 : -2], rng)
                file.write_bytes(checksummed.encode(checksummed.msgspec.Raw(body)))
            else:
                file.write_bytes(mutated(whole, rng))
            try:
                result = outlast.verify(folder, step=1, expect={"head": 0}, all=True)
                caught += len(result.problems) > 1
            except outlast.UsageError as error:
                caught += "Upgrade Outlast" in str(error)
            file.write_bytes(whole)
        assert caught > rounds / 5, folder
