"""Checks and times the Triton kernels on this machine's GPU, and writes a report to send us.

python -m bench.gpu_report               # the checks and the targets, in eight minutes at most
python -m bench.gpu_report check         # one part: check, models, or speed for every layer
python -m bench.gpu_report --rehearse    # on the CPU, with tiny shapes
"""

import argparse
import multiprocessing
import os
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from tests.shapes import Case

from .table import markdown, speed_table

_BYTES_PER_WORKER = 3 * 2**30
_NETWORKS = "Whole networks"
_contest = None  # a worker's own


def _worker_count(device):
    if device == "cpu":
        return 1
    return min(
        os.cpu_count() * 3 // 2, max(1, torch.cuda.get_device_properties().total_memory // _BYTES_PER_WORKER)
    )


def _start_worker():
    from torch._inductor import config

    config.compile_threads = 1  # the workers are the parallelism


def _machine(device):
    import triton

    versions = f"PyTorch {torch.__version__}, Triton {triton.__version__}"
    if device == "cpu":
        return f"A rehearsal on the CPU: its figures mean nothing. {versions}"
    from .gpu_speed import ceilings

    card, (bandwidth, rate) = torch.cuda.get_device_properties(), ceilings(torch.bfloat16, device)
    measured = f"copies {bandwidth / 1e12:.2f} TB/s, multiplies bfloat16 at {rate / 1e12:.0f} TFLOP/s"
    return f"{card.name} ({measured}); {versions}, cuDNN {torch.backends.cudnn.version()}"


def _run_check(check, device):
    try:
        return check(device)
    finally:
        torch.cuda.empty_cache()


def _advance(step, *arguments):
    """Runs one step of this worker's contest."""
    global _contest
    from .gpu_models import Heat, ModelContest
    from .gpu_speed import Contest

    if step == "start":
        _contest = None
        _contest = (ModelContest if isinstance(arguments[0], Heat) else Contest)(*arguments)
        return _contest.compile_ours()
    try:
        return getattr(_contest, step)()
    finally:
        torch.cuda.empty_cache()


class Report:
    """Rewrites its file after each result, so that a run that is cut off still counts."""

    def __init__(self, path, device, minutes):
        self.path, self.device, self.deadline = path, device, time.monotonic() + 60 * minutes
        self.checks, self.speeds, self.failures = [], {}, []
        context = multiprocessing.get_context("spawn")
        self.workers = [ProcessPoolExecutor(1, context, _start_worker) for _ in range(_worker_count(device))]
        self.heading = self.workers[0].submit(_machine, device).result()

    def write(self):
        sections = ["# qkernels on a GPU", self.heading]
        if _NETWORKS in self.speeds:
            from .gpu_models import model_table

            sections += [f"## {_NETWORKS}", model_table(self.speeds[_NETWORKS])]
        if layers := {title: results for title, results in self.speeds.items() if title != _NETWORKS}:
            sections += ["## Forward plus backward, against the fastest stock form", speed_table(layers)]
        if self.checks:
            sections += [f"## {len(self.checks)} checks passed", markdown(self.checks)]
        sections += [f"## Failed: {name}\n\n```\n{why}```" for name, why in self.failures]
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text("\n\n".join(sections) + "\n", encoding="utf-8")

    def wait(self, name, future):
        """Whether the job succeeded. A failure goes into the report, and the other jobs go on."""
        error = future.exception(timeout=max(0, self.deadline - time.monotonic()))
        if error:
            self.failures.append((name, "".join(traceback.format_exception(error))))
            print(f"FAILED {name}: {error}", file=sys.stderr)
            self.write()
        return not error

    def check(self, checks):
        jobs = {
            name: self.workers[index % len(self.workers)].submit(_run_check, check, self.device)
            for index, (name, check) in enumerate(checks.items())
        }
        for name, future in jobs.items():
            if self.wait(name, future):
                self.checks.append({"Check": name, "Largest relative error": f"{future.result():.1e}"})
                self.write()

    def speed(self, calls, compiled):
        for first in range(0, len(calls), len(self.workers)):
            batch = dict(zip(calls[first:], self.workers, strict=False))
            # Compiling happens in all workers at once. Whatever is timed has the machine to itself.
            for step in ("start", "tune", "compile_stock", "verify", "measure"):
                print(f"{step}: {self.deadline - time.monotonic():.0f} s left", file=sys.stderr)
                jobs = {}
                for call, worker in batch.items():
                    arguments = (*call[1:], self.device, compiled) if step == "start" else ()
                    jobs[call] = worker.submit(_advance, step, *arguments)
                    if step in ("tune", "verify", "measure"):
                        jobs[call].exception(timeout=max(0, self.deadline - time.monotonic()))
                    if step == "measure" and not jobs[call].exception():
                        self.speeds.setdefault(call[0], []).append(jobs[call].result())
                        self.write()
                batch = {
                    call: batch[call] for call, job in jobs.items() if self.wait(f"{call[1]} ({step})", job)
                }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", nargs="?", choices=["check", "models", "speed"])
    parser.add_argument("--only", nargs="+", default=[""], help="the calls and checks whose names start so")
    parser.add_argument("--eager", action="store_true", help="leave out the torch.compile rivals")
    parser.add_argument("--minutes", type=float, default=7.8, help="stop after this long")
    parser.add_argument("--out", type=Path, help="default: gpu-report/PART.md")
    parser.add_argument("--rehearse", action="store_true")
    args = parser.parse_args()
    if args.rehearse:
        os.environ["TRITON_INTERPRET"] = "1"
    elif not torch.cuda.is_available():
        parser.error("PyTorch sees no CUDA GPU; --rehearse runs the report on the CPU")
    from . import gpu_cases, gpu_checks, gpu_models

    rows = gpu_cases.ROWS if args.part == "speed" else gpu_cases.TARGETS
    if args.rehearse:
        rows = {"Rehearsal": [(Case("tiny", 1, 4, 4, (2, 2)), torch.float32)]}
    timed = {"models": {_NETWORKS: gpu_models.heats(args.rehearse)}, "speed": rows}
    checks = gpu_checks.rehearsal_checks() if args.rehearse else gpu_checks.all_checks()
    only, path = tuple(args.only), args.out or Path("gpu-report", f"{args.part or 'all'}.md")
    report = Report(path, "cpu" if args.rehearse else "cuda", args.minutes)
    try:
        if args.part in (None, "check"):
            report.check({name: check for name, check in checks.items() if name.startswith(only)})
        for rows in (rows for part, rows in timed.items() if args.part in (None, part)):
            calls = [
                (title, *call) for title in rows for call in rows[title] if call[0].name.startswith(only)
            ]
            report.speed(calls, compiled=not args.eager)
    except TimeoutError:
        report.failures.append(("the time limit", "Run the rest in parts, or with a larger --minutes.\n"))
    finally:
        report.write()
        for process in multiprocessing.active_children():
            process.kill()
    print(f"{len(report.checks)} checks passed, {len(report.failures)} failed; the report is in {path}")
    return bool(report.failures)


if __name__ == "__main__":
    sys.exit(main())
