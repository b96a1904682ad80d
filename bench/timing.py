"""Times rival callables against each other."""

import statistics

from qkernels.models.timing import seconds_per_call

ROUNDS = {"cpu": 7, "cuda": 9}
# A rival this many times slower than the best in a first look is not timed further.
HOPELESS = 2.0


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
