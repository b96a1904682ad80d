import pytest
import torch

from qkernels.models import TemplateAutoencoder
from qkernels.models.cae_fields import along_axes, sample, spline_weights, voxel_indices


def test_splines_keep_constants_and_are_symmetric():
    weights = spline_weights(18, 4)
    torch.testing.assert_close(weights.sum(1), torch.ones(18))
    torch.testing.assert_close(weights, weights.flip(0, 1))


def test_each_axis_gets_its_own_matrix():
    values, matrices = torch.randn(2, 3, 4, 5), [torch.randn(n + 3, n) for n in (3, 4, 5)]
    expected = torch.einsum("nabc,ia,jb,kc->nijk", values, *matrices)
    torch.testing.assert_close(along_axes(values, matrices), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("axis", range(3))
def test_places_are_voxel_indices(axis):
    volume = torch.rand(4, 6, 8)
    places = voxel_indices(volume.shape)[None]
    places[:, axis] += 1
    expected = volume.roll(-1, axis).index_fill(axis, torch.tensor(volume.shape[axis] - 1), 0)
    torch.testing.assert_close(sample(volume, places)[0], expected)


def test_both_grids_have_the_same_modes_and_lattice_size():
    coarse, fine = (TemplateAutoencoder(shape, 1) for shape in ((80, 96, 80), (160, 192, 160)))
    assert coarse.modes.shape == fine.modes.shape == (1, 5, 21, 25, 21)
    assert {m.template[lattice].shape for m in (coarse, fine) for lattice in m.lattices} == {(40, 48, 40)}
    visits = torch.zeros(coarse.shape)
    for lattice in coarse.lattices:
        visits[lattice] += 1
    assert (visits == 1).all()


def test_another_grid_is_refused():
    with pytest.raises(ValueError, match=r"\(1, 1, 8, 8, 9\).*\(N, 1, 8, 8, 8\)"):
        TemplateAutoencoder((8, 8, 8), 4).encode(torch.zeros(1, 1, 8, 8, 9))
