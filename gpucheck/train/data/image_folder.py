"""The files and classes of a folder of images, in Oort's, FedScale's or torchvision's layout."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpucheck.model.errors import InputError
from gpucheck.train.data.lines import read_bytes
from gpucheck.train.data.tables import TextRows, read_table
from gpucheck.train.types import Indices

_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp")
_LARGEST_DEFAULT_SIDE = 256


class Listing(NamedTuple):
    files: list[str]
    labels: Indices


def list_images(
    root: Path, train_rows: TextRows | None, map_path: str | None
) -> tuple[Listing, Listing]:
    """List the training and the test images. A CSV client map lists the former itself."""
    lists = root / "client_data_mapping"
    if train_rows is not None:
        beside = Path(str(map_path)).with_name("test.csv")
        test_list = beside if beside.exists() else lists / "test.csv"
        train_files = _from_rows(root / "train", train_rows, str(map_path))
        return train_files, _from_csv(root / "test", test_list)
    if (lists / "train.csv").exists() and not (root / "classTags").exists():
        train_files = _from_csv(root / "train", lists / "train.csv")
        return train_files, _from_csv(root / "test", lists / "test.csv")

    train, test = (_with_tags(root / part) for part in ("train", "test"))
    tags = sorted({tag for _, tag in train})
    if (root / "classTags").exists():
        tags = read_bytes(root / "classTags").decode("utf-8-sig", "replace").split()
    classes = {tag: number for number, tag in enumerate(tags)}
    return _in_classes(train, classes, root / "train"), _in_classes(test, classes, root / "test")


def default_side(file: str) -> int:
    from PIL import Image

    with Image.open(file) as image:
        return min(_LARGEST_DEFAULT_SIDE, *image.size)


def _from_csv(folder: Path, path: Path) -> Listing:
    if isinstance(rows := read_table(str(path), columns=3), dict):
        raise InputError(f"{path}: expected CSV")
    return _from_rows(folder, rows, str(path))


def _from_rows(folder: Path, rows: TextRows, path: str) -> Listing:
    for line, row in rows:
        if not row[-1].isdecimal() or len(row[-1]) > 6:
            raise InputError(f"{path}:{line}: the last column, {row[-1]!r}, is not a class number")
    # FedScale's other image sets give paths from the root.
    base = folder if (folder / rows[0][1][1]).exists() else folder.parent
    if not (base / rows[0][1][1]).exists():
        raise InputError(f"{path}:{rows[0][0]}: {folder / rows[0][1][1]} is not there")
    files = [os.path.join(base, row[1]) for _, row in rows]  # noqa: PTH118 (millions of them)
    return Listing(files, np.array([int(row[-1]) for _, row in rows]))


def _with_tags(folder: Path) -> list[tuple[str, str]]:
    """List each image with its class's tag, from IMAGE__TAG.jpg or TAG/IMAGE.jpg."""
    found = []
    for parent, subfolders, names in os.walk(folder, followlinks=True):
        subfolders[:] = [name for name in subfolders if parent == str(folder) and name[0] != "."]
        folder_tag = None if parent == str(folder) else Path(parent).name
        found += [
            (f"{parent}/{name}", tag)
            for name in names
            if name.lower().endswith(_SUFFIXES) and not name.startswith(".")
            if (tag := folder_tag or name.rpartition(".")[0].partition("__")[2])
        ]
    return sorted(found)  # hosts list a folder in different orders


def _in_classes(tagged: list[tuple[str, str]], classes: dict[str, int], folder: Path) -> Listing:
    if not (known := [(file, classes[tag]) for file, tag in tagged if tag in classes]):
        raise InputError(
            f"{folder} has no image of a known class, as NAME__TAG.jpg or TAG/NAME.jpg"
        )
    return Listing([file for file, _ in known], np.array([label for _, label in known]))
