import pytest

from deviceapi.errors import Invalid
from deviceapi.internal.codec.documents import read_documents

CLEAN = "a:\n  b: é\n"


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"---\n{CLEAN}---\n".encode(),
        CLEAN.rstrip().encode(),
        '{\n\t"a": {\n\t\t"b": "é"\n\t}\n}'.encode(),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, saved):
    (tmp_path / "f").write_bytes(saved)
    assert read_documents(str(tmp_path / "f")) == [{"a": {"b": "é"}}]


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (b"a:\n\tb: 1\n", "line 2.*spaces, not tabs"),
        ("a:\xa01\nb: 2".encode(), r"line 2.*in 'b: 2'"),
        (CLEAN.encode("latin-1"), "save it as UTF-8"),
        (b"a: 1\na: 2\n", "line 2: the key 'a' is given twice"),
        (b"a: !!python/object:os.system {}", "not YAML or JSON"),
        (b"a: 2026-13-45", "month"),
        (b"[" * 70 + b"]" * 70, "64 levels"),
        (BOMB.encode(), "200000 values"),
        (b"&a [*a]", "200000 values"),
        (b"#" * (4 * 2**20 + 1), "larger than the limit"),
    ],
    ids=range(10),
)
def test_a_file_that_cannot_be_read_names_the_cause(tmp_path, saved, cause):
    (tmp_path / "f").write_bytes(saved)
    with pytest.raises(Invalid, match=cause):
        read_documents(str(tmp_path / "f"))
