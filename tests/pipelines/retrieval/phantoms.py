"""Tiny prepared scans whose ventricle grows with age, and whose front is dark in men."""

import csv
from io import StringIO

import numpy as np

from qkernels.cli import main
from qkernels.pipelines.reading import scans
from qkernels.pipelines.storage import sheets

SHAPE = (16, 24, 16)
AFFINE = np.array([[8.0, 0, 0, -60], [0, 8, 0, -92], [0, 0, 8, -60], [0, 0, 0, 1]])


def ellipsoid(shape, centre, radii):
    return sum(((i - c) / r) ** 2 for i, c, r in zip(np.indices(shape), centre, radii, strict=True)) < 1


def phantom(number):
    """The voxels, the age and the sex."""
    age, sex, centre = 20 + number * 37 % 60, "FM"[number % 2], (7.5, 11.5, 7.5)
    voxels = np.random.default_rng(number).uniform(780, 820, SHAPE)
    voxels[ellipsoid(SHAPE, centre, np.array([3.5, 5.5, 3.5]) * age / 80)] = 300
    voxels[:, 17:] *= 0.7 if sex == "M" else 1
    return (voxels * ellipsoid(SHAPE, centre, (5.5, 9, 5.5))).astype(np.float32), age, sex


def write(path, voxels, affine=AFFINE):
    path.parent.mkdir(parents=True, exist_ok=True)
    scans.write(scans.Scan(np.ascontiguousarray(voxels), affine), path)
    return path


def write_sheet(path, numbers, split=lambda number: "train"):
    """The scans go in `scans/`, beside the sheet."""
    rows = []
    for number in numbers:
        voxels, age, sex = phantom(number)
        write(path.parent / "scans" / f"{number}.nii", voxels)
        rows.append([f"scans/{number}.nii", split(number), age, sex])
    path.write_text(sheets.as_csv(["path", "split", "age", "sex"], rows))
    return path


def cae(capsys, *arguments):
    """Runs a command, and gives its status, the rows that it printed, and its standard error."""
    capsys.readouterr()
    status = main(["cae", *map(str, arguments)])
    out, err = capsys.readouterr()
    return status, list(csv.DictReader(StringIO(out))), err
