"""Pictures from a folder."""

import statistics
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from diffsamp.support.errors import check_integer

FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM")
LITTER = ("__MACOSX", "Thumbs.db", "desktop.ini")
DEFAULT_SIDE, MOST_SIDE = 64, 1024


def read_pictures(folder: Path, side: int | None) -> tuple[np.ndarray, list[str] | None]:
    """Bytes (count, channel, height, width) and, if there are several subfolders, each picture's."""
    paths = _picture_files(folder)
    places = [path.relative_to(folder).parts for path in paths]
    loose = [place[0] for place in places if len(place) == 1]
    if 0 < len(loose) < len(paths):
        raise ValueError(f"{folder} has subfolders of pictures, which are classes, but {loose[0]} is in none")
    labels = None if loose or places[0][0] == places[-1][0] else [place[0] for place in places]
    size = _natural_size(paths) if side is None else (check_integer("size", side, 2, MOST_SIDE),) * 2
    pixels = np.empty((len(paths), 3, size[1], size[0]), np.uint8)
    grey = True
    for path, slot in zip(paths, pixels, strict=True):
        with _opened(path) as image:
            slot[:] = np.asarray(_fitted(image, size)).transpose(2, 0, 1)
        grey = grey and bool((slot == slot[0]).all())
    return pixels[:, :1] if grey else pixels, labels


def _picture_files(folder: Path) -> list[Path]:
    suffixes = {suffix for suffix, name in Image.registered_extensions().items() if name in FORMATS}
    # Each subfolder is searched by itself, so that it may be a link.
    files = sorted(
        path
        for entry in folder.iterdir()
        for path in (entry.rglob("*") if entry.is_dir() else [entry])
        if not path.is_dir()
        and not any(part.startswith(".") or part in LITTER for part in path.relative_to(folder).parts)
    )
    pictures = [path for path in files if path.suffix.lower() in suffixes]
    if not pictures:
        raise ValueError(f"{folder} holds no pictures ({', '.join(FORMATS)})")
    if others := [path for path in files if path.suffix.lower() not in suffixes]:
        warnings.warn(
            f"skipped {len(others):,} files that are no pictures, such as {others[0]}", stacklevel=2
        )
    return pictures


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        # Given a name, Pillow maps the file into memory, and then scrambles a rotated grey TIFF.
        with path.open("rb") as file:
            yield Image.open(file, formats=[name for name in FORMATS if name in Image.OPEN])
    except UnidentifiedImageError as error:
        raise ValueError(f"cannot read the picture {path}: it is none of {', '.join(FORMATS)}") from error
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read the picture {path}: {error}") from error


def _natural_size(paths: list[Path]) -> tuple[int, int]:
    """The upright size that small pictures share, or else a square that most of them fill."""
    sizes = []
    for path in paths:
        with _opened(path) as image:
            # Pillow itself turns the size of a TIFF.
            sideways = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation, 1) > 4
            sizes.append((image.height, image.width) if sideways else image.size)
    if len(set(sizes)) == 1 and max(sizes[0]) <= DEFAULT_SIDE:
        return sizes[0]
    return (min(DEFAULT_SIDE, statistics.median_high(map(min, sizes))),) * 2


def _fitted(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    """Upright, in RGB over white, and cropped about its centre to `size`."""
    image.draft(None, (2 * max(size),) * 2)  # large JPEGs decode faster at a fraction of their size
    image = ImageOps.exif_transpose(image)
    # Converting deeper pictures to bytes would clip them.
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError("its 32-bit values have no fixed range; put such data in a .npy file")
    image = ImageOps.fit(image.convert("RGBA"), size, Image.Resampling.LANCZOS)
    return Image.alpha_composite(Image.new("RGBA", size, "white"), image).convert("RGB")
