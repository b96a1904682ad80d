"""`python -m bench.search RUN`: times loading and searching an index of a million random codes."""

import argparse
import statistics
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from qkernels.pipelines.cae import index_folder
from qkernels.pipelines.cae.search import Archive
from qkernels.pipelines.cae.trained import Autoencoder


def fill(folder, run, codes):
    rows = ((f"/scans/{n}.nii.gz", f"{n:016x}", '{"age": "50"}', c.tobytes()) for n, c in enumerate(codes))
    with index_folder.claim(folder, run) as database, database.connection as connection:
        connection.executemany("INSERT INTO scans VALUES (NULL, ?, ?, ?, ?)", rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--codes", type=int, default=1_000_000)
    options = parser.parse_args()
    generator, size = np.random.default_rng(0), Autoencoder(options.run).code_size
    codes = generator.standard_normal((options.codes, size), np.float32)
    queries = generator.standard_normal((21, size), np.float32)
    with TemporaryDirectory() as folder:
        fill(Path(folder), options.run, codes)
        start = time.perf_counter()
        archive = Archive(folder)
        loading, times = time.perf_counter() - start, []
        for query in queries:
            start = time.perf_counter()
            matches = archive.nearest(query, 10)
            times.append(1000 * (time.perf_counter() - start))
    expected = np.linalg.norm(codes - queries[-1], axis=1).argsort()[:10]
    assert [match.path for match in matches] == [f"/scans/{n}.nii.gz" for n in expected]
    print(f"{len(archive):,} codes of {size} numbers: loaded in {loading:.1f} s")
    print(f"The nearest 10: median {statistics.median(times):.0f} ms, slowest {max(times):.0f} ms")


if __name__ == "__main__":
    main()
