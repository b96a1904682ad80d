"""PyTorch's tools on our kernels, compared with eager float64 on stock PyTorch."""

import copy
import pickle
from contextlib import contextmanager, nullcontext
from datetime import timedelta

import onnxruntime
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.func import functional_call, grad, vmap
from torch.nn.utils import fuse_conv_bn_eval, fuse_linear_bn_eval, parametrizations
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import qkernels

from .accuracy import LONG_FLOAT32, TOLERANCES

KERNELS = {"cpu": "cpu", "cuda": "triton"}
STAGES = {"forward", "input_grad", "weight_grad"}
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def device(request, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)
    torch.compiler.reset()
    return request.param


@contextmanager
def on_kernels(device, stages=STAGES):
    with qkernels.use_backend(KERNELS[device]), qkernels.record() as passes:
        yield
    assert {(p.backend, p.stage) for p in passes} == {(KERNELS[device], stage) for stage in stages}


def network(device):
    """Only calls that every back end's kernels serve."""
    return nn.Sequential(
        qkernels.QConv2d(8, 16, 3, padding=1),
        nn.Tanh(),
        qkernels.QConv2d(16, 8, 3, groups=2, product="hamilton"),
        nn.Tanh(),
        qkernels.QConvTranspose2d(8, 4, 3, padding=1),
    ).to(device)


def images(batch, device):
    return torch.randn(batch, 8, 7, 9, device=device)


class EveryLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.converter, self.pool = qkernels.QConverter(6), qkernels.QMaxPool2d(2)
        self.down = qkernels.QConv2d(24, 8, 3, padding="same", padding_mode="reflect", bias=False)
        self.up = qkernels.QConvTranspose2d(8, 8, 3, 2, 1, bias=False, product="hamilton")
        self.whiten, self.share = (qkernels.QBatchNorm2d(8, mode=mode) for mode in ("whiten", "variance"))
        self.group, self.head = qkernels.QGroupNorm(2, 16), qkernels.QLinear(16, 12)

    def forward(self, volume):
        skip = self.whiten(self.down(self.converter(volume)))
        x = self.share(self.up(self.pool(skip), output_size=(6, 6)))
        x = self.group(qkernels.cat([skip, x])).tanh()
        return qkernels.magnitude(self.head(x.mean((2, 3))))


def volumes(batch, device):
    return torch.randn(batch, 1, 6, 6, 6, device=device)


def step(model, x):
    """The output and the parameters' gradients."""
    y = model(x)
    return [y, *torch.autograd.grad(y.sin().sum(), list(model.parameters()))]


def exactly(function, model, x):
    with qkernels.use_backend("torch"):
        return function(copy.deepcopy(model).double(), x.double())


def assert_matches(actual, exact, tolerance=LONG_FLOAT32):
    for got, want in zip(actual, exact, strict=True):
        assert got.shape == want.shape
        assert (got - want).norm() <= tolerance * want.norm()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["nchw", "nhwc"])
def test_compile_once_for_every_batch_size(device, layout):
    model, counter = network(device), CompileCounterWithBackend("inductor")
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    for batch in (5, 2, 8):
        x = images(batch, device).contiguous(memory_format=layout)
        torch._dynamo.mark_dynamic(x, 0)
        with on_kernels(device):
            actual = step(compiled, x)
        assert_matches(actual, exactly(step, model, x))
    assert counter.frame_count == 1


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_compile_every_layer_with_dynamic_shapes(device, training):
    model = EveryLayer().to(device).double().train(training)
    twin = copy.deepcopy(model)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for batch, stance in ((5, "default"), (3, "fail_on_recompile")):
        x = volumes(batch, device).double()
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(step(compiled, x), step(twin, x))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def per_sample_gradients(model, x):
    def loss(parameters, sample):
        return functional_call(model, parameters, sample).sin().sum()

    return list(vmap(grad(loss), (None, 0))(dict(model.named_parameters()), x).values())


def looped_gradients(model, x):
    return [torch.stack(gradients) for gradients in zip(*(step(model, s)[1:] for s in x), strict=True)]


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_per_sample_gradients(device, compiled):
    model, x = network(device), images(3, device)
    function = torch.compile(per_sample_gradients, fullgraph=True, backend="aot_eager", disable=not compiled)
    with on_kernels(device):
        actual = function(model, x)
    assert_matches(actual, exactly(looped_gradients, model, x))


def test_per_sample_gradients_of_every_layer(device):
    model, x = EveryLayer().to(device).double().eval(), volumes(3, device).double().unsqueeze(1)
    torch.testing.assert_close(per_sample_gradients(model, x), looped_gradients(model, x))


def test_vmap_over_an_ensemble(device):
    models, x = [network(device) for _ in range(3)], images(2, device)
    with on_kernels(device, {"forward", "input_grad"}):
        actual = vmap(lambda state: functional_call(models[0], state, x))(
            torch.func.stack_module_state(models)[0]
        )
    assert_matches(actual, [exactly(step, model, x)[0] for model in models])


def test_gradient_penalty(device):
    def penalty_gradients(model, x):
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(model.parameters()))

    model, x = network(device), images(2, device)
    with on_kernels(device):
        actual = penalty_gradients(model, x)
    assert_matches(actual, exactly(penalty_gradients, model, x))


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast(device, dtype, compiled):
    # Values that the short type holds exactly, so that only the layer's own error is measured.
    layer = qkernels.QConv2d(8, 16, 3, product="hamilton").to(device, dtype).float()
    x, dy = images(2, device).to(dtype).float(), torch.randn(2, 16, 5, 7, device=device).to(dtype)

    def results(model, x):
        with torch.autocast(device, dtype):
            y = model(x.requires_grad_())
        return [y, *torch.autograd.grad(y, [x, *model.parameters()], dy.to(y.dtype))]

    # The C++ kernels are float32 only.
    with on_kernels(device) if device == "cuda" else nullcontext():
        actual = results(torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer, x)
    assert [t.dtype for t in actual] == [dtype, *[torch.float32] * 3]
    assert_matches(actual, exactly(results, layer, x), TOLERANCES[dtype])


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_every_layer_trains_under_autocast(device, compiled):
    model, x = EveryLayer().to(device), volumes(4, device)
    with torch.autocast(device, torch.bfloat16):
        y = torch.compile(model, fullgraph=True, backend="aot_eager")(x) if compiled else model(x)
    y.sum().backward()
    assert y.dtype == torch.bfloat16
    assert all(p.grad.dtype == torch.float32 and p.grad.isfinite().all() for p in model.parameters())


def test_compiled_whitening_stays_float32_under_autocast(device):
    norm, x = qkernels.QBatchNorm2d(8, mode="whiten", device=device), 300 * images(4, device)
    compiled = torch.autocast(device, torch.float16)(torch.compile(norm, fullgraph=True, backend="aot_eager"))
    y = compiled(x)
    assert_matches([y, *torch.autograd.grad(y.sin().sum(), list(norm.parameters()))], exactly(step, norm, x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(device, reentrant):
    model, x = network(device), images(2, device).requires_grad_()
    with on_kernels(device):
        checkpoint(model, x, use_reentrant=reentrant).sin().sum().backward()
    assert_matches([parameter.grad for parameter in model.parameters()], exactly(step, model, x)[1:])


def test_meta_device(device):
    with torch.device("meta"):
        everything, model = EveryLayer(), network("meta")
    y, *gradients = step(everything, volumes(2, "meta"))
    assert (y.shape, y.is_meta) == ((2, 3), True)
    assert [g.shape for g in gradients] == [p.shape for p in everything.parameters()]
    for layer in model.to_empty(device=device)[::2]:
        layer.reset_parameters()
    x = images(2, device)
    with on_kernels(device):
        actual = step(model, x)
    assert_matches(actual, exactly(step, model, x))


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))], ids=["copy", "pickle"]
)
def test_copies_of_a_used_model(device, clone):
    model, x = network(device), images(2, device)
    with on_kernels(device):
        assert_matches(step(model, x), step(clone(model), x))
    everything, x = EveryLayer().to(device), volumes(2, device)
    everything(x)
    assert_matches([clone(everything).eval()(x)], [everything.eval()(x)])


def data_parallel_rank(rank, model, x, device, folder):
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=120))
    replica = nn.parallel.DistributedDataParallel(copy.deepcopy(model).to(device))
    with on_kernels(device):
        for _ in range(2):  # the second step uses rebuilt buckets
            replica.zero_grad()
            replica(x.chunk(2)[rank].to(device)).sin().sum().backward()
    torch.save([2 * parameter.grad.cpu() for parameter in replica.parameters()], folder / f"{rank}.pt")
    dist.destroy_process_group()


def test_distributed_data_parallel(device, tmp_path):
    model, x = network("cpu"), images(4, "cpu")
    torch.multiprocessing.spawn(data_parallel_rank, (model, x, device, tmp_path), nprocs=2)
    for rank in range(2):
        assert_matches(torch.load(tmp_path / f"{rank}.pt"), exactly(step, model, x)[1:])


def with_statistics(model, x):
    model(x)
    return model.eval()


EXPORTED = pytest.mark.parametrize(
    ("build", "draw"),
    [(network, images), (lambda device: EveryLayer().to(device), volumes)],
    ids=["convolutions", "every-layer"],
)
ANY_BATCH = [{0: torch.export.Dim.DYNAMIC}]


@pytest.mark.parametrize("strict", [False, True], ids=["non-strict", "strict"])
@EXPORTED
def test_export_holds_only_stock_operators(device, build, draw, strict):
    model, x = with_statistics(build(device), draw(4, device)), draw(5, device)
    with qkernels.use_backend(KERNELS[device]):
        program = torch.export.export(model, (draw(3, device),), dynamic_shapes=ANY_BATCH, strict=strict)
    assert not [node for node in program.graph.nodes if "qkernels" in str(node.target)]
    assert_matches([program.module()(x)], [model(x)])


def test_export_for_any_image_size(device):
    pool = qkernels.QMaxPool2d(2, stride=1)  # with a stride, torch 2.11 pins each size's parity
    model = nn.Sequential(network(device), qkernels.QBatchNorm2d(4, mode="whiten"), pool)
    model, any_size = model.to(device).eval(), [dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)]
    program = torch.export.export(model, (images(3, device),), dynamic_shapes=any_size)
    x = torch.randn(2, 8, 24, 21, device=device)
    assert_matches([program.module()(x)], [model(x)])


@EXPORTED
def test_onnx_runs_in_onnxruntime(device, build, draw, tmp_path):
    model, x, path = with_statistics(build(device), draw(4, device)), draw(5, device), tmp_path / "model.onnx"
    torch.onnx.export(model, (draw(3, device),), path, dynamic_shapes=ANY_BATCH, verbose=False)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (y,) = session.run(None, {session.get_inputs()[0].name: x.cpu().numpy()})
    assert_matches([torch.from_numpy(y)], [model(x).cpu()])


@pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)
def test_tracers(device):
    model, x = network(device), images(2, device)
    assert_matches([torch.jit.trace(model, images(3, device))(x)], [model(x)])
    with on_kernels(device):
        actual = step(torch.fx.symbolic_trace(model), x)
    assert_matches(actual, exactly(step, model, x))


@pytest.mark.parametrize("product", ["separable", "hamilton"])
def test_folding_a_norm_into_the_filters_is_refused(product):
    conv, linear = qkernels.QConv2d(8, 8, 3, product=product), qkernels.QLinear(8, 8, product=product)
    for fuse, layer in ((fuse_conv_bn_eval, conv), (fuse_linear_bn_eval, linear)):
        with pytest.raises(TypeError, match="cannot be folded"):
            fuse(layer.eval(), nn.BatchNorm1d(8).eval())
        layer.weight = nn.Parameter(2 * layer.weight.detach())  # other code may still replace it


@pytest.mark.parametrize(("product", "convolutions"), [("separable", 4), ("hamilton", 16)])
def test_flops_are_counted(product, convolutions):
    model = qkernels.FusedBlock(qkernels.QConv2d(8, 12, 3, product=product), nn.ReLU())
    with FlopCounterMode(display=False) as counter:
        model(torch.randn(1, 8, 7, 7)).sum().backward()
    passes, multiplications = 2, 2 * 3 * 3**2 * 5**2
    assert counter.get_total_flops() == passes * convolutions * 2 * multiplications


@pytest.mark.parametrize("product", ["separable", "hamilton"])
def test_weight_norm_keeps_the_layer_and_spectral_norm_bounds_its_gain_by_two(product):
    torch.manual_seed(0)
    layer, basis = qkernels.QLinear(16, 24, bias=False, product=product), torch.eye(16)
    torch.testing.assert_close(parametrizations.weight_norm(copy.deepcopy(layer))(basis), layer(basis))
    matrix = parametrizations.spectral_norm(layer, n_power_iterations=100)(basis)
    assert 1 <= torch.linalg.matrix_norm(matrix, 2) <= 2
