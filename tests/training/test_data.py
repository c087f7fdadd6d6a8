import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from diffsamp.training import from_array, read_data

TABLE = "age,income,kind\n31,1200.5,b\n45,900,a\n28,-3e2,b\n"
NUMBERS = [[31, 1200.5], [45, 900], [28, -300]]
PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 8, 3), np.uint8)


def in_own_units(data):
    along = (-1, *[1] * (data.values.ndim - 2))
    offset, scale = (np.reshape(part, along) for part in (data.description.offset, data.description.scale))
    return offset + scale * data.values.numpy()


def test_columns_of_any_size_are_standardised_without_loss():
    array = np.random.default_rng(0).normal([1e9, 0, 0.1], [1, 1e-6, 0], (500, 3))
    data = from_array(array)
    np.testing.assert_allclose(data.values.mean(0), 0, atol=1e-5)
    np.testing.assert_allclose(data.values.std(0, correction=0), [1, 1, 0], atol=1e-5)
    assert (abs(in_own_units(data) - array).max(0) < [1e-5, 1e-11, 1e-14]).all()


def test_every_layout_of_pictures_gives_the_same_batch():
    first, rows = PIXELS.transpose(0, 3, 1, 2), torch.arange(4)
    for array in (PIXELS, first, np.asfortranarray(PIXELS)):
        np.testing.assert_allclose(from_array(array).batch(rows), first / 127.5 - 1, atol=1e-6)
    assert from_array(PIXELS[..., 0]).description == from_array(PIXELS[..., :1]).description


@pytest.mark.parametrize("array", [PIXELS / 255, PIXELS * 3.0 + 270, PIXELS > 99, PIXELS // 128])
def test_other_images_fill_the_range_and_keep_their_units(array):
    data = from_array(array)
    np.testing.assert_allclose(data.batch(torch.arange(4)).aminmax(), [-1, 1], atol=1e-6)
    np.testing.assert_allclose(in_own_units(data), array.transpose(0, 3, 1, 2), atol=1e-4)


@pytest.mark.parametrize(
    ("array", "labels", "cause"),
    [
        ([[1, 2], [np.nan, 4]], None, "sample 1 "),
        ([[1, 2]], None, "two or more"),
        (["a", "b"], None, "real numbers"),
        ([1, 2, 3], [0, 1], "one label each"),
        ([1, 2, 3], np.eye(3), "one label each"),
        ([1, 2, 3], [0, 0.5, 1], "whole numbers"),
        (np.arange(10_001), np.arange(10_001), "the most is 10,000"),
    ],
)
def test_bad_arrays_are_refused(array, labels, cause):
    with pytest.raises(ValueError, match=cause):
        from_array(array, labels)


def test_arrays_and_labels_are_found_in_files(tmp_path):
    labels = [10.0, 2.0, 10.0]
    expected = from_array(NUMBERS, labels)
    assert (expected.description.classes, expected.labels.tolist()) == (("2", "10"), [1, 0, 1])
    np.save(tmp_path / "x.npy", np.array(NUMBERS, ">f8"))
    np.save(tmp_path / "y.npy", labels)
    np.savez(tmp_path / "two.npz", y=labels, x=NUMBERS)
    np.savez(tmp_path / "three.npz", x_test=[1, 2], x=NUMBERS, y=labels)
    assert read_data(tmp_path / "x.npy", tmp_path / "y.npy").description == expected.description
    assert read_data(tmp_path / "two.npz", "y").description == expected.description
    assert read_data(tmp_path / "three.npz", "y", key="x").description == expected.description
    with pytest.raises(ValueError, match="'x_test', 'x', 'y'; name the data with --key"):
        read_data(tmp_path / "three.npz", "y")


@pytest.mark.parametrize(("name", "save"), [("a.npy", np.save), ("a.npz", np.savez)])
def test_nothing_is_unpickled(tmp_path, name, save):
    save(tmp_path / name, np.array([1.0, 2.0], object))
    with pytest.raises(ValueError, match="never unpickled"):
        read_data(tmp_path / name)


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        TABLE.replace(",", ";"),
        TABLE.replace("\n", ",\n"),
        TABLE.replace(",", "\t"),
        TABLE.replace(",", " , ").replace("\n", "\n\n,,\n"),
        TABLE.replace("900,a", '"900","a"'),
        ",age,income,kind\n0,31,1200.5,b\n1,45,900,a\n2,28,-300,b",
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    (tmp_path / "a.csv").write_bytes(text.encode())
    expected = from_array(NUMBERS, ["b", "a", "b"], ["age", "income"])
    assert read_data(tmp_path / "a.csv", "kind").description == expected.description


@pytest.mark.parametrize("header", ["", "0,1\n", "# x,y\n"])
def test_a_first_row_is_data_unless_it_is_a_header(tmp_path, header):
    (tmp_path / "a.csv").write_text(header + "31,1200.5\n45,900\n28,-300\n")
    np.testing.assert_allclose(in_own_units(read_data(tmp_path / "a.csv")), NUMBERS, rtol=1e-6)


@pytest.mark.parametrize(
    ("text", "label", "cause"),
    [
        (TABLE, None, "line 2, column 'kind': 'b' .* --labels"),
        (TABLE, "type", "column named 'type'"),
        (TABLE.replace("900", ""), "kind", "line 3, column 'income'"),
        (TABLE.replace("900,", ""), "kind", "line 3 has 2 cells"),
        ("kind,x\na,1\n,2\n", "kind", "line 3 has no label"),
        ("1,n/a\n3,4\n5,6\n", None, "line 1, column '2'"),
        ("x;y\n1,234;2\n3;4\n", None, "line 2, column 'x': '1,234'"),
        (",2\n3,4\n5,6\n", None, "line 1, column '1'"),
        ("", None, "two or more"),
    ],
)
def test_a_bad_table_is_refused_at_its_line(tmp_path, text, label, cause):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(ValueError, match=cause):
        read_data(tmp_path / "a.csv", label)


def test_subfolders_are_classes_and_stray_files_are_skipped(tmp_path):
    for name, pixels in zip(["cats/1.png", "cats/x/2.BMP", "dogs/1.tif", "dogs/2.png"], PIXELS, strict=True):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / name)
    for name in ("cats/._1.png", "dogs/Thumbs.db", "notes.txt"):
        (tmp_path / name).write_text("no picture")
    with pytest.warns(UserWarning, match="skipped 1 .*notes.txt"):
        data = read_data(tmp_path)
    assert data.description == from_array(PIXELS, ["cats", "cats", "dogs", "dogs"]).description
    (tmp_path / "notes.txt").rename(tmp_path / "dogs/3.jpg")
    with pytest.raises(ValueError, match=r"cannot read the picture .*3\.jpg"):
        read_data(tmp_path)
    (tmp_path / "dogs/3.jpg").rename(tmp_path / "3.jpg")
    with pytest.raises(ValueError, match=r"3\.jpg is in none"):
        read_data(tmp_path)


def test_every_mode_and_rotation_gives_the_upright_picture(tmp_path):
    grey = PIXELS[0, ..., 0].copy()
    grey[0, 0] = 255
    picture, exif = Image.fromarray(grey), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for suffix in ("png", "tif"):
        picture.transpose(Image.Transpose.ROTATE_90).save(tmp_path / f"turned.{suffix}", exif=exif)
    for mode in ("L", "P", "RGB", "CMYK"):
        picture.convert(mode).save(tmp_path / f"{mode}.tif")
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    clear = picture.convert("RGBA")
    clear.putpixel((0, 0), (200, 0, 0, 0))
    clear.save(tmp_path / "clear.png")
    np.testing.assert_array_equal(read_data(tmp_path).values, np.broadcast_to(grey, (8, 1, 6, 8)))


def test_mixed_sizes_are_cropped_about_the_centre(tmp_path):
    wide = Image.new("RGB", (300, 80), "blue")
    wide.paste("red", (75, 0, 225, 80))
    wide.save(tmp_path / "wide.png")
    Image.new("RGB", (500, 900), "red").save(tmp_path / "tall.jpg")
    for size, side in ((None, 64), (10, 10)):
        data = read_data(tmp_path, size=size)
        assert (data.description.shape, data.labels) == ((3, side, side), None)
        assert abs(data.values.movedim(1, 3) - torch.tensor([255, 0, 0])).max() <= 2
