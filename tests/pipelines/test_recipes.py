from dataclasses import replace

import pytest

from qkernels.pipelines.errors import PipelineError
from qkernels.pipelines.published.catalogue import SETS
from qkernels.pipelines.recipes import DEFAULT, PAPER


def test_the_paper_warms_up_for_five_epochs_then_decays_each_epoch():
    rates = PAPER.learning_rates(2)
    assert rates[:10] == pytest.approx([n * 1e-4 for n in range(1, 11)])
    assert rates[10:] == pytest.approx([1e-3 * 0.96**epoch for epoch in range(45) for _ in range(2)])


def test_the_default_rises_to_its_rate_and_falls_to_almost_nothing():
    rates = DEFAULT.learning_rates(40)
    assert max(rates) == DEFAULT.learning_rate
    assert 0 < rates[-1] < rates[0] < DEFAULT.learning_rate / 10


@pytest.mark.parametrize("recipe", [DEFAULT, PAPER])
def test_a_run_of_one_step_still_learns(recipe):
    assert replace(recipe, epochs=1).learning_rates(1) == [recipe.learning_rate]


def test_the_default_mirrors_only_safe_data_unless_asked():
    sided = SETS["organmnist3d"].mirror_safe
    assert DEFAULT.for_data(sided, 1000).mirror is False
    assert DEFAULT.for_data(SETS["vesselmnist3d"].mirror_safe, 1000).mirror is True
    assert replace(DEFAULT, mirror=True).for_data(sided, 1000).mirror is True
    assert PAPER.for_data(sided, 1000).mirror is True


def test_predictions_are_averaged_over_flips_only_where_training_mirrors():
    assert len(set(DEFAULT.for_data(True, 1000).views())) == 8
    assert DEFAULT.for_data(False, 1000).views() == PAPER.views() == [(1, 2, 3)]


def test_the_paper_uses_none_of_our_additions():
    assert not any((PAPER.averaging, PAPER.settling, PAPER.muon, PAPER.balance, PAPER.shift))


def test_no_epochs_is_refused():
    with pytest.raises(PipelineError, match="epochs is 0"):
        replace(DEFAULT, epochs=0)


def test_the_default_does_not_shift_a_small_set():
    assert (DEFAULT.for_data(False, 110).shift, DEFAULT.for_data(False, 1000).shift) == (0, DEFAULT.shift)
