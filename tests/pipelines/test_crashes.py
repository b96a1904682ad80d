"""`kill -9` and a full disk lose nothing finished, and the same command then ends as an undisturbed one.

QKERNELS_CRASHES is the number of trials in each test. QKERNELS_SMALL_DISK names a folder on a file system
of some 40 MB, which the tests fill; without it, a limit on the size of files makes the writes fail.
"""

import json
import multiprocessing
import os
import random
import re
import shutil
import signal
import sqlite3
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

import pytest
import torch

from .files import snapshot, write_set
from .scan_files import study

resource = pytest.importorskip("resource", reason="needs fork and SIGKILL")
from qkernels.cli import main  # noqa: E402
from qkernels.pipelines import run_folder  # noqa: E402
from qkernels.pipelines.reports import plots  # noqa: E402

from .retrieval.phantoms import write_sheet  # noqa: E402

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, autograd refuses to fork")
TRIALS = int(os.environ.get("QKERNELS_CRASHES", "1"))
SMALL_DISK = os.environ.get("QKERNELS_SMALL_DISK")
CHANGES = ("os.rename", "os.remove", "os.mkdir", "os.rmdir")


class Command:
    """Runs in a fork of this process, which has paid for the imports."""

    def __init__(self, arguments, out, earlier=None):
        self.arguments, self.out, self.earlier = [*map(str, arguments), "--out", str(out)], out, earlier
        self.reset()
        assert main(self.arguments) == 0
        self.expected = self.result()
        self.reset()
        start = time.perf_counter()
        self.changes = self.run()[1].count("CHANGE")
        self.seconds = time.perf_counter() - start

    def reset(self):
        shutil.rmtree(self.out, ignore_errors=True)
        if self.earlier:
            shutil.copytree(self.earlier, self.out)

    def run(self, change=0, fault=None, seconds=None):
        """The exit status and the log. `fault` comes before that change to the disk, or a kill in time."""
        reader, writer = os.pipe()
        child = multiprocessing.get_context("fork").Process(target=self._child, args=(writer, change, fault))
        child.start()
        os.close(writer)
        if seconds is not None:
            time.sleep(seconds)
            child.kill()
        with open(reader, encoding="utf-8", errors="replace") as pipe:
            log = pipe.read()
        child.join()
        return child.exitcode, log

    def _child(self, log, change, fault):
        sys.stdout = sys.stderr = open(log, "w", buffering=1, encoding="utf-8")  # noqa: SIM115
        seen, connect = [], sqlite3.connect

        def note(what):
            print("CHANGE", what)
            seen.append(what)
            if len(seen) == change:
                fault()

        def watch(event, values):
            changes = event in CHANGES or (event == "open" and values[2] & (os.O_WRONLY | os.O_RDWR))
            if changes and str(values[0]).startswith(str(self.out)):
                note(event)

        def watched(*values, **options):
            connection = connect(*values, **options)
            connection.set_trace_callback(lambda text: "COMMIT" in text and note("COMMIT"))
            return connection

        sqlite3.connect = watched
        sys.addaudithook(watch)
        sys.exit(main(self.arguments))

    def result(self):
        """Every visible file, apart from the times that it holds."""
        files = {}
        for path, content in snapshot(self.out).items():
            if path.name == "metrics.json":
                content = json.loads(content) | {"train_seconds": None}
            elif path.name == "table.csv":
                header, *rows = (line.split(",") for line in content.decode().split())
                content = [[c for n, c in zip(header, r, strict=True) if "seconds" not in n] for r in rows]
            elif path.name == "table.md":
                content = content.count(b"\n")
            elif path.suffix == ".sqlite":
                with closing(sqlite3.connect(path)) as connection:
                    content = list(connection.iterdump())
            files[path] = content
        return files

    def goes_on(self, log):
        """After a crash that left this log."""
        if self.earlier:  # one whole run or the other, at every moment
            assert run_folder.load(self.out).description["seed"] in (0, 1)
        runs = [path.parent for path in self.out.glob("*/*/*/run.json")]
        assert len(runs) >= len(re.findall(r"run \d+/", log))
        finished = [snapshot(run) for run in runs]

        status, again = self.run()
        assert status == 0, again
        assert self.result() == self.expected
        assert [snapshot(run) for run in runs] == finished
        assert not set(re.findall(r"epoch \d+/", log)) & set(re.findall(r"epoch \d+/", again))
        if known := re.search(r"knew (\d+)", again):  # one commit makes the tables, and one may be cut off
            assert int(known[1]) >= log.count("COMMIT") - 2
        assert not list(self.out.rglob(".qkernels-prepared*")) + list(self.out.rglob(".qkernels-staging"))


@pytest.fixture(scope="module", params=["train", "train-over-a-run", "compare", "index"])
def command(request, tmp_path_factory):
    root, threads = tmp_path_factory.mktemp("crashes"), torch.get_num_threads()
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(dir=SMALL_DISK or root) as disk:
        for name in ("curves", "roc", "confusion", "score_against_time"):  # most of a tiny run's time
            patch.setattr(plots, name, lambda *arguments: bytes(9000))
        out, earlier = Path(disk, "out"), None
        if request.param == "compare":
            write_set(root, size=4, counts=(8, 4, 4))
            arguments = ["compare", "vesselmnist3d", "--root", root, "--size", 4, "--epochs", 2]
            arguments += ["--models", "qcnn", "--runs", 2]
        elif request.param == "index":
            sheet = write_sheet(root / "scans.csv", range(8), lambda n: "train" if n < 6 else "val")
            training = ["cae", "train", str(sheet), "--recipe", "paper", "--depth", "1", "--epochs", "1"]
            assert main([*training, "--out", str(root / "run")]) == 0
            arguments = ["cae", "index", root / "run", sheet]
        else:
            arguments = ["train", study(root), "--label", "sex", "--size", 4, "--epochs", 2, "--resume"]
            if request.param == "train-over-a-run":
                earlier = root / "earlier"
                assert main([*map(str, arguments), "--seed", "1", "--out", str(earlier)]) == 0
                arguments.append("--overwrite")
        yield Command(arguments, out, earlier)
    torch.set_num_threads(threads)


def some_changes(command, seed):
    return random.Random(seed).sample(range(1, command.changes + 1), min(TRIALS, command.changes))


def test_a_kill_at_any_moment(command):
    generator, kills = random.Random(0), 0
    while kills < TRIALS:
        command.reset()
        status, log = command.run(seconds=(seconds := generator.uniform(0, command.seconds)))
        if status == 0:  # it ended first
            command.seconds = seconds * 1.1
            continue
        assert status == -signal.SIGKILL, log
        command.goes_on(log)
        kills += 1


def test_a_kill_between_two_changes_to_the_disk(command):
    for change in some_changes(command, 1):
        command.reset()
        status, log = command.run(change, lambda: os.kill(os.getpid(), signal.SIGKILL))
        assert status == -signal.SIGKILL, log
        command.goes_on(log)


def test_a_full_disk(command):
    ballast = command.out.with_name("ballast")

    def fill():
        if not SMALL_DISK:
            return resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        with suppress(OSError), ballast.open("wb", buffering=0) as file:
            while True:
                file.write(bytes(2**20))

    for change in some_changes(command, 2):
        command.reset()
        status, log = command.run(change, fill)
        ballast.unlink(missing_ok=True)
        assert status in (0, 1) and "Traceback" not in log, log
        assert status == 0 or re.search(f"error: .*{re.escape(str(command.out))}.*space", log), log
        command.goes_on(log)
