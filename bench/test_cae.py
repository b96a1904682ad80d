"""The paper's autoencoder on one full-size scan: encoding, a training step, and the step's peak memory."""

from functools import partial

import torch

from qkernels.pipelines.classifier.costs import peak_bytes

from .cae_rivals import FULL_SIZE, networks, training_step, with_compiled
from .timing import seconds_per_call

CPU = torch.device("cpu")


def first_look(calls):
    """Seconds for each call. A stock one takes so long that only the fastest joins the race."""
    times = {}
    for name, call in calls.items():
        call()
        times[name] = seconds_per_call(call, 1, CPU)
    return times


def fastest(calls, times):
    name = min(times, key=times.get)
    return {name: calls[name]}


def test_encode(compete, compiled):
    volumes, (ours, stock) = torch.rand(1, 1, *FULL_SIZE), networks()
    encoders = {name: model.encoder for name, model in stock.items() if "plain" in name}
    encoders = with_compiled(encoders) if compiled else encoders
    calls = {name: torch.no_grad()(partial(encoder, volumes)) for name, encoder in encoders.items()}
    encode = torch.no_grad()(partial(ours["ours"].encode, volumes))
    compete("CAE3D", "encode", 0, {"ours": encode}, fastest(calls, first_look(calls)))


def test_step(compete, compiled, report):
    volumes, (ours, stock) = torch.rand(1, 1, *FULL_SIZE), networks()
    stock = with_compiled(stock) if compiled else stock
    steps = {name: training_step(model, volumes) for name, model in stock.items()}
    times, step = first_look(steps), training_step(ours["ours"], volumes)
    times["ours"] = compete("CAE3D", "step", 0, {"ours": step}, fastest(steps, times)).times["ours"]
    peaks = {name: peak_bytes(call, CPU) for name, call in ({"ours": step} | steps).items()}
    for name, peak in peaks.items():
        row = {
            "Form": name,
            "Step, s": f"{times[name]:.2f}",
            "Our speed-up": f"{times[name] / times['ours']:.1f}×",
            "Peak, MB": f"{peak / 1e6:.0f}",
            "Our share": f"{peaks['ours'] / peak:.2f}",
        }
        report("a CAE3D step in each form (the stock ones timed once)", row)
