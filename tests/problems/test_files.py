import bz2
import gzip
import hashlib
import http.server
import lzma
import os
import struct
import threading
import tracemalloc
from functools import partial

import numpy as np
import pytest
import scipy.sparse

from lagrad import problems
from lagrad.errors import BadInput
from lagrad.problems import files, public, read_table

LIBSVM = "# two classes\n2 1:0.5 3:-1 # first\n\n1\n2 qid:7 2:4\n"
CSV = "kind,size,colour\ncat,1.5,red\ndog,20,blue\ncat,3,blue\n"


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return str(tmp_path / name)

    return save


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain", LIBSVM),
        ("windows.txt", "\ufeff" + LIBSVM.replace("\n", "\r\n")),
        ("tabs", LIBSVM.replace("\n", "\r").replace(" ", "\t")),
        ("a.gz", gzip.compress(LIBSVM.encode(), mtime=0)),
        ("a.BZ2", bz2.compress(LIBSVM.encode())),
        ("a.xz", lzma.compress(LIBSVM.encode())),
    ],
    ids=range(6),
)
def test_libsvm_stays_sparse_and_keeps_its_labels(saved, name, content):
    table = read_table(saved(name, content))
    assert scipy.sparse.issparse(table.features)
    assert table.features.toarray().tolist() == [[0.5, 0, -1], [0, 0, 0], [0, 4, 0]]
    assert table.labels.tolist() == [2, 1, 2]


@pytest.mark.parametrize(
    "content",
    [
        CSV,
        CSV.replace(",", "\t"),
        CSV.replace(",", ";").replace(".", ","),
        CSV.replace(",", " | "),
        "\ufeff" + CSV.replace("\n", "\r\n"),
        CSV.replace("\n", ",,\n\n,,\n"),
        "Pets, 2020\n\n" + CSV,
        CSV.replace("kind,size", '"KIND", Size'),
        ",colour,size,kind\n0,red,1.5,cat\n1,blue,20,dog\n2,blue,3,cat",
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(saved, content):
    table = read_table(saved("pets.csv", content), label="kind")
    assert table.features.tolist() == [[0, 1, 1.5], [1, 0, 20], [1, 0, 3]]
    assert table.labels.tolist() == ["cat", "dog", "cat"]


def test_missing_values_are_reported_with_their_rows(saved, caplog):
    table = read_table(saved("pets.csv", CSV + "\ndog,NA,\n,7,green\n"), label="kind")
    assert table.features.tolist() == [[0, 1, 1.5], [1, 0, 20], [1, 0, 3], [0, 0, 3]]
    for note in ("row 7: kind is missing", "row 6: size is missing", "row 6: colour is missing"):
        assert f"pets.csv, {note}" in caplog.text


def test_numeric_labels_and_ignored_columns(saved):
    table = read_table(saved("pets.tsv.gz", gzip.compress(CSV.encode())), label="size", ignore=["Colour"])
    assert table.features.tolist() == [[1, 0], [0, 1], [1, 0]]
    assert table.labels.tolist() == [1.5, 20, 3]


@pytest.mark.parametrize(
    ("name", "content", "label", "message"),
    [
        ("a", LIBSVM + "1 2:x\n1 y\n", None, "a, row 6: cannot read '1 2:x'"),
        ("a", "1 3:1 2:1\n", None, "row 1: .*sorted"),
        ("a", "1 1:1\n1 1:nan\n", None, "row 2: .*not finite"),
        ("a", "1 1:1\n1 99999999999:1\n", None, "row 2: .*index is above"),
        ("a", "# nothing\n", None, "no rows with features"),
        ("a.txt", CSV, None, "row 1: .*a CSV file needs label="),
        ("a.gz", LIBSVM, None, "cannot read .*a.gz"),
        ("a.npz", LIBSVM, None, "cannot read .*a.npz"),
        ("a.csv", CSV.encode("utf-16"), "kind", "not UTF-8"),
        ("a.csv", "", "kind", "no header"),
        ("a.csv", "kind,size\n", "kind", "no row with both kind and a feature"),
        ("a.csv", CSV, None, "label=NAME .columns: kind, size, colour"),
        ("a.csv", CSV, "knd", "did you mean 'kind'"),
        ("a.csv", CSV, "dog", "unknown column"),
        ("a.csv", CSV + "cat,1\n", "kind", "row 5: 2 values under 3 column names"),
        ("a.csv", CSV + "cat,1,5,red\n", "kind", "row 5: 4 values under 3"),
        ("a.csv", CSV + 'cat,1,"red\ndog,2,red\n', "kind", "row 5: .*quote"),
        ("a.csv", CSV + CSV, "kind", "row 5: the header comes again"),
        ("a.csv", CSV + "cat,4 kg,red\n", "kind", "row 5: size holds numbers, but '4 kg'"),
        ("a.csv", CSV + "cat,inf,red\n", "kind", "row 5: size holds numbers, but 'inf'"),
        ("a.csv", "kind;size\ncat;1,500\ndog;2,500\n", "kind", "row 2: size holds numbers, but '1,500'"),
        ("a.csv", "kind;size\ncat;1,5\ndog;2.500\n", "kind", "row 3: size holds numbers, but '2.500'"),
        ("a.csv", CSV + "Cat,1,red\n", "kind", "row 5: kind is 'Cat' here and 'cat' in row 2"),
        ("a.csv", "kind,a,a\ncat,1,2\n", "kind", "row 1: two columns are named 'a'"),
        ("a.csv", "kind,id\n" + "".join(f"cat,n{i}\n" for i in range(1001)), "kind", r"ignore=\[id\]"),
    ],
    ids=range(25),
)
def test_a_bad_file_gets_one_line_with_the_row_and_the_cause(saved, name, content, label, message):
    with pytest.raises(BadInput, match=message) as caught:
        read_table(saved(name, content), label)
    assert name in str(caught.value)
    assert "\n" not in str(caught.value)


def test_a_file_past_the_limit_is_refused_once_decompressed(saved, monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES", 1000)
    with pytest.raises(BadInput, match="more than 1,000 bytes"):
        read_table(saved("a.gz", gzip.compress(b"1 1:1\n" * 1000)))


def test_a_small_file_takes_little_memory(saved):
    read_table(path := saved("pets.csv", CSV), label="kind")  # for the imports
    tracemalloc.start()
    try:
        read_table(path, label="kind")
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


BARE = "1.5,red,cat\n20,blue,dog\n3,red,cat\n4,blue,dog\n"


@pytest.mark.parametrize("label", [-1, "-1", 2])
@pytest.mark.parametrize(
    "content",
    [
        BARE,
        BARE.replace(",", "\t"),
        BARE.replace(",", ";").replace(".", ","),
        BARE.replace(",", "   "),
        BARE.replace("\n", ",\n"),
        "Pets\n" + BARE,
        "a size,b colour,kind\n" + BARE,
        "Pets, 2020\na size,b colour,kind\n" + BARE,
        "0,1,2\n" + BARE,
    ],
    ids=range(9),
)
def test_a_position_as_label_reads_every_example_and_no_header(saved, content, label):
    table = read_table(saved("pets.data", content), label)
    assert table.features.tolist() == [[1.5, 0, 1], [20, 1, 0], [3, 0, 1], [4, 1, 0]]
    assert table.labels.tolist() == ["cat", "dog", "cat", "dog"]


@pytest.mark.parametrize(
    ("content", "labels"),
    [
        ("1,5,3\n2,7,3\n1,9,4\n", [1, 2, 1]),
        ("1,5,3\n1,5,3\n2,9,4\n", [1, 1, 2]),
        ("1,?,3\n2,7,3\n1,9,4\n", [1, 2, 1]),
        ("1,5,\n2,7,3\n1,9,4\n", [1, 2, 1]),
        ("p,x,s\ne,x,y\np,b,s\n", ["p", "e", "p"]),
    ],
)
def test_the_first_example_is_kept_whatever_it_holds(saved, content, labels):
    assert read_table(saved("a.csv", content), label=0).labels.tolist() == labels


def test_positions_follow_the_file_and_not_the_alphabet(saved):
    rows = [[10 * (row + 1) + place**2 for place in range(13)] for row in range(2)]
    path = saved("a.csv", "".join(",".join(map(str, row)) + "\n" for row in rows))
    assert read_table(path, label=0, ignore=[-1, 1]).features.tolist() == [row[2:-1] for row in rows]


@pytest.mark.parametrize(
    ("content", "label"),
    [
        ("colour,kind\nred,cat\nred,cat\nred,dog\nblue,dog\n", -1),
        ("size,2019,kind\n1,2,cat\n3,4,dog\n5,6,cat\n7,8,dog\n", -1),
        ("2019,2020,2021\n1,2,0\n3,4,1\n5,6,0\n7,8,1\n", -1),
        ("0,1,2\n1,2,0\n3,4,1\n5,6,0\n7,8,1\n", -1),
    ],
)
def test_an_ambiguous_first_row_is_the_users_to_decide(saved, content, label):
    path = saved("a.csv", content)
    with pytest.raises(BadInput, match=r"row 1: it is ambiguous.*header=true"):
        read_table(path, label)
    assert len(read_table(path, label, header=True).labels) == 4


@pytest.mark.parametrize(
    ("content", "label", "message"),
    [
        (BARE, None, "has no header.*a position from 0 to 2, or -1"),
        (BARE, "kind", "has no header"),
        (BARE, "cat", "ambiguous"),
        (BARE, "1.5", "ambiguous"),
        ("2.5,red,fox\n" + BARE, "fox", "ambiguous"),
        (BARE, 3, "a position from 0 to 2"),
        ("7,red\n" + BARE, -1, "row 1: 2 values"),
        (BARE + "1,red,cat,9\n", -1, "row 5: 4 values"),
        (BARE + "big,red,cat\n", -1, r"row 5: column 0 holds numbers.*ignore=\[0\]"),
    ],
)
def test_an_example_is_never_taken_for_names(saved, content, label, message):
    with pytest.raises(BadInput, match=message):
        read_table(saved("a.csv", content), label)


def test_header_false_keeps_a_first_row_of_rare_words(saved):
    assert len(read_table(saved("a.csv", "2,green,fox\n" + BARE), -1, header=False).labels) == 5


@pytest.mark.parametrize("names", ["2019,2020,kind", "size,2020,kind", "size,cat,kind"])
def test_a_named_label_finds_a_header_that_has_numbers(saved, names):
    assert read_table(saved("a.csv", f"{names}\n1,2,cat\n3,4,dog\n"), "kind").features.shape == (2, 2)


def test_a_row_longer_than_a_cell_may_be(saved):
    cell = "x" * 70_000
    table = read_table(saved("a.csv", f"a,b,kind\n{cell},{cell},cat\n"), "kind")
    assert table.labels.tolist() == ["cat"]


def column_of(saved, cell, rows=240):
    return saved("a.csv", "reading,kind\n" + "".join(f'"{cell(i)}",{i % 2}\n' for i in range(rows)))


@pytest.mark.parametrize(
    "cell",
    [
        lambda i: f"{i / 7:.2f} mm",
        lambda i: f"{i % 20}kg",
        lambda i: f"USD {i % 30}.50",
        lambda i: f"2024-01-{i % 28 + 1:02}T09:30:00Z",
        lambda i: f"Jan {i % 28 + 1}, 2024",
        lambda i: f"Mon 9:{i % 60:02}",
        lambda i: i if i % 3 == 0 else "unknown",
        lambda i: f"patient-{i}",
    ],
    ids=range(8),
)
def test_text_that_is_not_categories_is_refused_by_its_column(saved, cell):
    with pytest.raises(BadInput, match=r"reading .*ignore=\[reading\]"):
        read_table(column_of(saved, cell), "kind")


@pytest.mark.parametrize(
    ("cell", "width"),
    [
        (lambda i: f"{36 + i % 2 * 24} months", 2),
        (lambda i: f"A{i % 120}", 120),
        (lambda i: f"{i % 15 + 4}th", 15),
    ],
)
def test_categories_may_hold_digits(saved, cell, width):
    assert read_table(column_of(saved, cell), "kind").features.shape == (240, width)


def idx(array, code=0x08, dtype="u1"):
    return struct.pack(f">2xBB{array.ndim}I", code, array.ndim, *array.shape) + array.astype(dtype).tobytes()


IMAGES, LABELS = np.arange(60).reshape(10, 2, 3), np.arange(10) % 3 + 1


@pytest.mark.parametrize(
    ("name", "test", "pack"),
    [
        ("{}-{}-idx{}-ubyte.gz", "t10k", gzip.compress),
        ("{}-{}.idx{}-ubyte", "t10k", bytes),
        ("raw/emnist-letters-{}-{}-idx{}-ubyte.xz", "test", lzma.compress),
    ],
)
def test_idx_files_are_read_from_their_folder_or_by_the_images(saved, tmp_path, name, test, pack):
    (tmp_path / "raw").mkdir()
    for part, rows in ((test, slice(7, 10)), ("train", slice(7))):
        saved(name.format(part, "labels", 1), pack(idx(LABELS[rows])))
        images = saved(name.format(part, "images", 3), pack(idx(IMAGES[rows])))
    for data in (tmp_path, images):
        table = read_table(data)
        assert table.features.tolist() == IMAGES.reshape(10, 6).tolist()
        assert (table.labels.tolist(), table.held_out) == (LABELS.tolist(), 3)
    problem = problems.mnist(data=str(tmp_path))
    x, y = problem.train.tensors
    assert (x.shape, y.tolist(), len(problem.test)) == ((7, 1, 2, 3), LABELS[:7].tolist(), 3)
    assert (x.mean(), x.std()) == pytest.approx((0, 1), abs=1e-3)
    assert problem.model(x).shape == (7, 4)


@pytest.mark.parametrize(("code", "dtype"), [(0x09, "i1"), (0x0C, ">i4"), (0x0E, ">f8")])
def test_idx_of_other_types_and_without_a_test_set(saved, tmp_path, code, dtype):
    saved("images.idx", idx(-IMAGES, code, dtype))
    saved("labels.idx", idx(LABELS, code, dtype))
    assert read_table(tmp_path).features[1].tolist() == [-6, -7, -8, -9, -10, -11]
    assert problems.mnist(data=str(tmp_path)).size == 8


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"images": idx(IMAGES)}, "no pair of IDX files"),
        ({"images": idx(IMAGES)[:-1], "labels": idx(LABELS)}, "images is damaged"),
        ({"images": idx(IMAGES), "labels": b"1,2"}, "labels is not an IDX file"),
        ({"images": idx(IMAGES), "labels": idx(LABELS[1:])}, "a label for each of 10 rows"),
        (dict.fromkeys(["a-images", "a-labels", "b-images", "b-labels"], b""), "several data sets"),
    ],
    ids=range(5),
)
def test_bad_idx_files(saved, tmp_path, contents, message):
    for name, content in contents.items():
        saved(name, content)
    with pytest.raises(BadInput, match=message):
        read_table(tmp_path)


def test_npz_keeps_its_own_test_rows(tmp_path):
    x = np.arange(12, dtype=np.uint8).reshape(3, 2, 2)
    np.savez(tmp_path / "a.npz", X_train=x[:2], y_train=[[0], [1]], X_test=x[2:], y_test=[1])
    table = read_table(str(tmp_path / "a.npz"))
    assert table.features.tolist() == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]
    assert (table.labels.tolist(), table.held_out) == ([0, 1, 1], 1)
    np.savez(tmp_path / "a.npz", kind=["a", "b", "a"], pixels=x)
    assert read_table(str(tmp_path / "a.npz"), label="kind").labels.tolist() == ["a", "b", "a"]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": [1], "b": [1]}, "has the arrays a, b; it needs x and y"),
        ({"x": [1, 2], "y": [1]}, "a label for each of 2 rows"),
        ({"x": [[1], [np.nan]], "y": [0, 1]}, r"x\[1\] is not finite"),
        ({"x": np.array([{}]), "y": [0]}, "plain arrays"),
    ],
)
def test_a_bad_npz(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(BadInput, match=message):
        read_table(str(tmp_path / "a.npz"))


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A folder served on loopback in place of the public sources, and an empty cache."""
    (served := tmp_path / "served").mkdir()
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        monkeypatch.setattr(public, "SOURCES", dict.fromkeys(public.SOURCES, url))
        monkeypatch.setitem(public.SHA256, "libsvm/mushrooms", hashlib.sha256(LIBSVM.encode()).hexdigest())
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.delenv("LAGRAD_DATA", raising=False)
        yield served
        server.shutdown()


def test_a_download_is_checked_and_then_cached(mirror):
    with pytest.raises(BadInput, match=r"HTTPError.*LAGRAD_DATA/libsvm/mushrooms"):
        read_table("mushrooms")
    (mirror / "mushrooms").write_text("1 1:1\n")
    with pytest.raises(BadInput, match="checksum is wrong"):
        read_table("mushrooms")
    (mirror / "mushrooms").write_text(LIBSVM)
    assert read_table("mushrooms").labels.tolist() == [2, 1, 2]
    (mirror / "mushrooms").unlink()
    assert read_table("mushrooms").labels.tolist() == [2, 1, 2]


def test_a_local_copy_is_checked_too(mirror, tmp_path, monkeypatch):
    monkeypatch.setenv("LAGRAD_DATA", str(tmp_path))
    (tmp_path / "libsvm").mkdir()
    (tmp_path / "libsvm/mushrooms").write_text(LIBSVM)
    assert read_table("mushrooms").labels.tolist() == [2, 1, 2]
    (tmp_path / "libsvm/mushrooms").write_text(LIBSVM[:-5])
    with pytest.raises(BadInput, match="is damaged"):
        read_table("mushrooms")


def test_mnist_downloads_and_scales(mirror, monkeypatch):
    from lagrad.problems import mnist

    for name in [name for name in public.SHA256 if name.startswith("mnist/")]:
        content = gzip.compress(bytes(16 + 784) + b"\xff" * 784 if "images" in name else bytes(8) + b"\3\7")
        (mirror / name.removeprefix("mnist/")).write_bytes(content)
        monkeypatch.setitem(public.SHA256, name, hashlib.sha256(content).hexdigest())
    images, labels = mnist(standardise=False).train.tensors
    assert (images.mean((1, 2, 3)).tolist(), labels.tolist()) == ([0, 1], [3, 7])
    assert mnist().test.tensors[0][:, 0, 0, 0].tolist() == pytest.approx([-0.4242, 2.8215], abs=1e-4)


@pytest.mark.skipif("LAGRAD_DATA" not in os.environ, reason="needs LAGRAD_DATA")
@pytest.mark.parametrize(
    ("name", "label", "shape", "labels"),
    [
        ("libsvm/mushrooms", None, (8124, 112), {1, 2}),
        ("libsvm/a1a", None, (1605, 119), {-1, 1}),
        ("csv/penguins.csv", "species", (344, 10), {"Adelie", "Chinstrap", "Gentoo"}),
    ],
)
def test_public_files(name, label, shape, labels):
    table = read_table(str(public.data_folder() / name), label)
    assert (table.features.shape, set(table.labels.tolist())) == (shape, labels)
