import gzip
import struct

import numpy as np
import pytest
from PIL import Image

import bittrue
from bittrue.data import open_data
from bittrue.graphs.ports import Port
from bittrue.graphs.preprocessing import Preprocessing

GREY, COLOUR, ROW = Port("in", "in", (1, 4, 6), True), Port("in", "in", (3, 4, 6), True), Port("in", "in", (3,))
X, Y = np.random.default_rng(0).integers(0, 256, (5, 1, 4, 6), dtype=np.uint8), np.array([2, 0, 1, 1, 0])


def read(data, port=GREY, labels=None, training=False, **preprocessing):
    dataset = open_data(data, [port], Preprocessing(**preprocessing), labels, training=training)
    return dataset.samples(everything := np.arange(len(dataset)))["in"], dataset.truth(everything)


@pytest.mark.parametrize(
    "arrays",
    [
        {"x": X, "y": Y},
        {"X": X.astype(np.int64), "Y": Y},
        {"x_train": X[:2], "y_train": Y[:2], "x_test": X[:, 0], "y_test": Y},
        {"in": X.transpose(0, 2, 3, 1), "labels": Y},
        {"x": X.reshape(5, 24), "y": Y},
    ],
)
def test_npz(arrays, tmp_path):
    np.savez(tmp_path / "d.npz", **arrays)
    np.testing.assert_equal(read(tmp_path / "d.npz"), (X, Y))


def test_calibration_takes_keras_training_samples_and_never_the_wrong_labels():
    assert len(read({"x_train": X[:2], "x_test": X}, training=True)[0]) == 2
    assert read({"x_train": X, "y_train": Y, "x_test": X})[1] is None


def test_channels_last_is_resolved_and_a_transposed_image_is_not():
    x = np.arange(5 * 72).reshape(5, 3, 4, 6)
    np.testing.assert_equal(read(x.transpose(0, 2, 3, 1), COLOUR)[0], x)
    for doubtful in (x.transpose(0, 1, 3, 2), x.reshape(5, 72)):
        with pytest.raises(bittrue.InputError, match=r"takes samples of shape \(3, 4, 6\)"):
            read(doubtful, COLOUR)


def test_npy_with_labels_apart(tmp_path):
    np.save(tmp_path / "x.npy", np.asfortranarray(X))
    np.save(tmp_path / "y.npy", Y)
    (tmp_path / "y.csv").write_text("id,label\n" + "".join(f"{i},{y}\n" for i, y in enumerate(Y)))
    (tmp_path / "y.txt").write_text("\n".join(map(str, Y)))
    for labels in ("y.npy", "y.csv", "y.txt"):
        np.testing.assert_equal(read(tmp_path / "x.npy", labels=tmp_path / labels), (X, Y))


def test_idx(tmp_path):
    (images := tmp_path / "t10k-images-idx3-ubyte.gz").write_bytes(
        gzip.compress(struct.pack(">4I", 0x803, 5, 4, 6) + X.tobytes())
    )
    (tmp_path / "t10k-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, 5) + bytes(Y.tolist()))
    np.testing.assert_equal(read(images), (X, Y))
    np.testing.assert_equal(read(tmp_path), (X, Y))
    images.write_bytes(images.read_bytes()[:-20])
    with pytest.raises(bittrue.InputError, match="cut short"):
        read(images)


@pytest.mark.parametrize("name", ["d.npz", "d.npy"])
def test_cut_files_and_pickles_are_refused(name, tmp_path):
    save = (lambda x: np.savez(tmp_path / name, x=x)) if name == "d.npz" else (lambda x: np.save(tmp_path / name, x))
    save(np.array([{"code": 1}]))
    with pytest.raises(bittrue.InputError, match="never unpickles"):
        read(tmp_path / name)
    save(X)
    whole = (tmp_path / name).read_bytes()
    for length in (0, 5, 40, len(whole) - 30):
        (tmp_path / name).write_bytes(whole[:length])
        with pytest.raises(bittrue.InputError, match=name):
            read(tmp_path / name)


def test_a_folder_as_people_keep_them(tmp_path):
    files = {
        "cat/a.PNG": ("RGB", (6, 4)),
        "cat/more/b.bmp": ("L", (12, 30)),
        "dog/c.png": ("RGBA", (60, 8)),
        "dog/d.JPG": ("RGB", (3, 2)),
    }
    for name, (mode, size) in (files | {".ipynb_checkpoints/e.png": ("L", (6, 4))}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        Image.new(mode, size, "#808080").save(tmp_path / name)
    for stray in ("README.txt", "cat/Thumbs.db", "dog/._c.png"):
        (tmp_path / stray).write_text("not an image")
    np.testing.assert_equal(read(tmp_path, COLOUR), (np.full((4, 3, 4, 6), 128), [0, 0, 1, 1]))
    (tmp_path / "dog/f.png").write_text("not an image")
    with pytest.raises(bittrue.InputError, match=r"f\.png cannot be read"):
        read(tmp_path, COLOUR)


def test_folders_named_by_index_and_deep_pixels(tmp_path):
    for label in (2, 10):
        (tmp_path / str(label)).mkdir()
        Image.fromarray(np.full((4, 6), 1000 * label, np.uint16)).save(tmp_path / str(label) / "a.png")
    x, y = read(tmp_path)
    assert (x[:, 0, 0, 0].tolist(), y.tolist()) == ([10_000, 2_000], [10, 2])


def test_resize_and_crop_are_pillows(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (20, 31, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    right = np.asarray(Image.fromarray(pixels).resize((12, 8), Image.Resampling.BILINEAR))[2:6, 3:9].transpose(2, 0, 1)
    for data in (tmp_path, pixels[None], pixels.transpose(2, 0, 1)[None]):
        np.testing.assert_equal(read(data, COLOUR, resize=(8,), crop=(4, 6))[0][0], right)
    with pytest.raises(bittrue.InputError, match="too small to crop"):
        read(tmp_path, COLOUR, crop=(30,))


@pytest.mark.parametrize(
    "text",
    [
        "a,b,c,label\n1.5,-2,3,1\n4,0.25,6e0,0\n",
        "\ufeffLabel;A;B;C\r\n1;1,5;-2;3\r\n;;;\r\n0;4;0,25;6\r\n",
        "Measurements of 3 May 2024,,,\n,,,\na,b,c, CLASS \n1.5, -2, 3, 1.0\n\n4, 0.25, 6, 0.0",
        "sep=\t\na\tb\tc\ty\n1.5\t\u22122\t3\t1\n4\t.25\t6\t0\n",
        '"a","b","c","target"\r"1,5","-2","3","1"\r"4","0,25","6","0"\r',
        ",0,1,2,label\n0,1.5,-2,3,1\n1,4,0.25,6,0\n",
        "1.5,-2,3,1\n4,0.25,6,0\n",
        "a,b,c,species\n1.5,-2,3,Rose\n4,0.25,6,iris\n",
        "a,b,c,kind\nmm,mm,mm,\n1.5,-2,3,e\u0301\n4,0.25,6,B\n",
        "# a b c label\n1.5  -2 3 1\n4 0.25 6 0\n",
    ],
)
def test_csv_as_spreadsheets_save_it(text, tmp_path):
    (tmp_path / "d.CSV").write_bytes(text.encode())
    np.testing.assert_equal(read(tmp_path / "d.CSV", ROW), ([[1.5, -2, 3], [4, 0.25, 6]], [1, 0]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2,3,0\n0,5,6,1\n", "not clear which holds the labels"),
        ("a,b,c,label\n1,2,3,0\n1,,3,0\n", "Line 3 .* has ''"),
        ("a,b,c,label\n1,2,3,0\n1,2,3,0\n1,2\n", "Line 4 .* has 2 cells"),
        ("a,b,c,label\n1,2,3,0\n1,NaN,3,0\n", "Line 3 .* 'NaN'"),
        ('a,b,c,label\n"1,234",2,3,0\n', "decimals or thousands"),
        ("a;b;c;label\n1.234;2,5;3;0\n", "decimals or thousands"),
        ("a,b,label\n1,2,0\n", "has 2 columns of values"),
        ("a,b,c,label\n", "no samples|empty"),
        ("", "empty"),
    ],
)
def test_doubtful_csv_names_the_cause(text, message, tmp_path):
    (tmp_path / "d.csv").write_text(text)
    with pytest.raises(bittrue.InputError, match=message):
        read(tmp_path / "d.csv", ROW)
