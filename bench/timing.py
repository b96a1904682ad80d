"""Times rival callables against each other."""

import statistics
import time

import torch

ROUNDS = {"cpu": 7, "cuda": 9}
# A rival this many times slower than the best in a first look is not timed further.
HOPELESS = 2.0


def seconds_per_call(step, calls, device):
    """Wall time of back-to-back calls, so the host's time and the device's both count."""
    wait = torch.cuda.synchronize if torch.device(device).type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    wait()
    return (time.perf_counter() - start) / calls


def race(ours, rivals, device="cpu", burst=0.02):
    """Median seconds per call of each named callable, from interleaved bursts of about `burst` seconds."""
    steps = ours | rivals
    times = {}
    for name, step in steps.items():
        step()
        first = seconds_per_call(step, 1, device)
        times[name] = min(first, seconds_per_call(step, max(1, int(burst / 4 / first)), device))
    best = min((times[name] for name in rivals), default=0)
    samples = {name: [] for name in steps if name in ours or times[name] < HOPELESS * best}
    for _ in range(ROUNDS[device]):
        for name, found in samples.items():
            # Each is timed as in a loop of its own, not on the caches and free pages that another left.
            steps[name]()
            found.append(seconds_per_call(steps[name], max(1, int(burst / times[name])), device))
    return times | {name: statistics.median(found) for name, found in samples.items()}
