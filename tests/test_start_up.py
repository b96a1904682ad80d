"""Dynamo and SymPy take seconds to import, so they load only once something is compiled."""

import subprocess
import sys
from pathlib import Path

# A new process, in which the first thing that Dynamo traces is what needs the registration most.
SCRIPT = """
import sys, torch, qkernels
from torch.func import functional_call, grad

layer, x = qkernels.QConv2d(4, 4, 3), torch.randn(2, 4, 5, 5)
qkernels.QBatchNorm2d(4, mode="whiten")(layer(x)).sum().backward()
assert not {"torch._dynamo", "sympy"} & set(sys.modules)

slopes = grad(lambda parameters: functional_call(layer, parameters, x).sin().sum())
parameters = dict(layer.named_parameters())
compiled = torch.compile(slopes, fullgraph=True, backend="aot_eager")
with qkernels.record() as passes:
    actual = compiled(parameters)
assert "weight_grad" in {p.stage for p in passes}
torch.testing.assert_close(actual, slopes(parameters))
with torch.compiler.set_stance("fail_on_recompile"):
    compiled(parameters)
"""


def test_dynamo_loads_on_first_compilation_and_still_gets_the_gradients():
    root = Path(__file__).parents[1]
    result = subprocess.run([sys.executable, "-c", SCRIPT], cwd=root, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
