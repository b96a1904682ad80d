import pytest
import torch

from qkernels.pipelines.training.muon import Muon, orthogonalised


@pytest.mark.parametrize("shape", [(2, 5, 40), (2, 40, 5)])
def test_singular_values_come_near_one_and_the_vectors_stay(shape):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    values = torch.tensor([[1e3], [1e-3]]) * torch.logspace(0, -1.5, 5)
    found = left.mT @ orthogonalised(left @ values.diag_embed() @ right) @ right.mT
    torch.testing.assert_close(found, torch.eye(5).expand(2, 5, 5), atol=0.35, rtol=0)
    assert found.triu(1).abs().max() < 1e-4


def test_no_gradient_gives_no_update():
    assert not orthogonalised(torch.zeros(1, 3, 4)).any()


def test_each_stacked_matrix_moves_as_under_pytorchs_muon():
    torch.manual_seed(0)
    start = torch.randn(8, 6, 3, 3).contiguous(memory_format=torch.channels_last)
    weight = start.clone().requires_grad_()
    matrices = [part.flatten(1).clone().requires_grad_() for part in start.chunk(2)]
    ours = Muon({weight: 2}, torch.tensor(0.1), 1.0, 0.3)
    theirs = torch.optim.Muon(matrices, 0.1, 0.3, momentum=0.9, ns_steps=4, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        weight.grad = torch.randn_like(weight)
        for matrix, gradient in zip(matrices, weight.grad.chunk(2), strict=True):
            matrix.grad = gradient.flatten(1).clone()
        ours.step()
        theirs.step()
    expected = torch.cat(matrices).view(start.shape)
    assert (weight - expected).norm() < 0.03 * (expected - start).norm()  # PyTorch's iterates in bfloat16
