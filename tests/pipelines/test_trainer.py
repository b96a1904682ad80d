from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch

from qkernels.models import MODELS
from qkernels.pipelines.classifier import costs
from qkernels.pipelines.classifier.classification import Classification
from qkernels.pipelines.datasets import synthetic
from qkernels.pipelines.errors import PipelineError
from qkernels.pipelines.recipes import DEFAULT, PAPER
from qkernels.pipelines.storage.data import Split
from qkernels.pipelines.training import devices
from qkernels.pipelines.training.trainer import Trainer

from .files import cuda

CPU = torch.device("cpu")


def trainer_of(model, data, recipe, seed, device):
    return Trainer(Classification(model, data, recipe, device), seed)


def weights(trainer):
    return torch.cat([p.detach().flatten() for p in trainer.model.parameters()])


@pytest.mark.parametrize("model", MODELS)
def test_the_same_seed_gives_the_same_weights(model):
    def trained(seed):
        trainer = trainer_of(model, synthetic.shapes(6, (35, 3), 0), replace(PAPER, epochs=1), seed, CPU)
        trainer.train_epoch(0)
        return weights(trainer)

    assert torch.equal(trained(1), trained(1))
    assert not torch.equal(trained(1), trained(2))


def test_an_epoch_sees_each_volume_once_at_the_scheduled_rates():
    recipe = replace(DEFAULT, epochs=2, batch_size=4, learning_rate=1e-3, muon=0)
    trainer, steps = trainer_of("cnn25d", synthetic.shapes(4, (9, 3), 0), recipe, 0, CPU), []

    def note(indices):
        steps.append(
            (indices.tolist(), [group["lr"].item() for group in trainer.step.optimiser.param_groups])
        )
        trainer.step(indices)

    trainer.run_step = note
    assert trainer.train_epoch(1) == pytest.approx(np.log(3), abs=0.3)
    assert [len(indices) for indices, _ in steps] == [4, 4, 1]
    assert sorted(index for indices, _ in steps for index in indices) == list(range(9))
    np.testing.assert_allclose(
        [rates for _, rates in steps], [[r, r] for r in recipe.learning_rates(3)[3:]], 1e-6
    )


def test_the_result_is_an_average_that_favours_recent_weights():
    recipe = replace(DEFAULT, epochs=2, batch_size=4, averaging=0.25)
    trainer, steps = trainer_of("cnn25d", synthetic.shapes(4, (9, 3), 0), recipe, 0, CPU), []
    for epoch in range(2):
        trainer.train_epoch(epoch, lambda: steps.append(deepcopy(trainer.model.state_dict())))
    shares = (torch.linspace(0, 1, 7) ** 3).diff()  # over a long run, a mean age of a quarter
    for name in ("features.block2.conv.weight", "features.block2.norm.running_var"):
        expected = sum(share * state[name] for share, state in zip(shares, steps, strict=True))
        torch.testing.assert_close(trainer.result.state_dict()[name], expected)


@pytest.mark.parametrize("balance", [0.0, 0.5, 1.0])
def test_rare_classes_are_drawn_more_often_and_evenly(balance):
    torch.manual_seed(0)
    data, sizes = synthetic.shapes(4, (3, 3), 0), np.array([81, 16, 4])
    labels = np.repeat(np.arange(3), sizes)
    data = replace(data, train=Split(data.train.volumes[labels], labels))
    task = Classification("qcnn", data, replace(DEFAULT, balance=balance), CPU)
    counts = torch.stack([task.order().bincount(minlength=101) for _ in range(200)]).numpy()
    expected = sizes[labels] ** -balance * 101 / (sizes ** (1 - balance)).sum()
    assert (counts.sum(1) == 101).all() and (abs(counts - expected) < 1).all()
    np.testing.assert_allclose(counts.mean(0), expected, atol=0.15)


def test_a_task_can_slow_or_stop_some_parameters():
    class Partly(Classification):
        def rate_factor(self, parameter):
            return 0.0 if parameter.startswith("head.") else 1.0

    trainer = Trainer(Partly("cnn25d", synthetic.shapes(4, (9, 3), 0), PAPER, CPU), 0)
    before = deepcopy(trainer.model.state_dict())
    trainer.train_epoch(0)
    for name, parameter in trainer.model.named_parameters():
        assert torch.equal(parameter, before[name]) == name.startswith("head.")


def test_unknown_models_and_devices_are_named():
    with pytest.raises(PipelineError, match=r"'resnet'.*qcnn"):
        trainer_of("resnet", synthetic.shapes(4, (3, 3), 0), DEFAULT, 0, CPU)
    with pytest.raises(PipelineError, match=r"'cuda:99'.*use cpu"):
        devices.prepare("cuda:99")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=cuda)])
def test_peak_memory_is_the_most_held_at_once(device):
    def work():
        held = [torch.empty(2**18, dtype=torch.uint8, device=device) for _ in range(3)]
        held.clear()
        held.append(torch.empty(2**19, dtype=torch.uint8, device=device))

    assert costs.peak_bytes(work, torch.device(device)) == 3 * 2**18


@cuda
@pytest.mark.filterwarnings("ignore:This instance was constructed with capturable=True")
@pytest.mark.parametrize("model", MODELS)
def test_cuda_graphs_train_as_eager_steps_do(model):
    data = synthetic.shapes(16, (70, 30), 0)
    recipe = replace(DEFAULT, epochs=6, learning_rate=3e-4, dropout=0.0, mirror=False, shift=0.0, muon=1.0)

    def trained(graphs):
        trainer = trainer_of(model, data, recipe, 0, devices.prepare("cuda"))
        start = weights(trainer)
        if not graphs:
            trainer.run_step = trainer.step
        losses = [trainer.train_epoch(epoch) for epoch in range(recipe.epochs)]
        return trainer, losses, weights(trainer) - start

    (replayed, losses, change), (eager, eager_losses, eager_change) = trained(True), trained(False)
    assert sorted(replayed.run_step.graphs) == [6, 32]
    assert {state["step"].item() for state in replayed.step.optimiser.state.values()} == {18}
    assert replayed.model.features.block1.norm.num_batches_tracked.item() == 18
    assert losses == pytest.approx(eager_losses, abs=0.03)
    assert torch.cosine_similarity(change, eager_change, 0) > 0.9
    assert change.norm().item() == pytest.approx(eager_change.norm().item(), rel=0.05)
    np.testing.assert_allclose(replayed.validate(), eager.validate(), atol=0.05)


@cuda
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("model", MODELS)
def test_cuda_replays_draw_new_randomness_follow_the_rate_and_never_wait(model):
    trainer = trainer_of(
        model, synthetic.shapes(16, (160, 3), 0), replace(DEFAULT, shift_from=0), 0, devices.prepare("cuda")
    )
    trainer.train_epoch(0)
    before, indices, losses = weights(trainer), torch.arange(32, device="cuda"), []
    trainer.step.rate.zero_()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(3):
            trainer.step.loss_sum.zero_()
            trainer.run_step(indices)
            losses.append(trainer.step.loss_sum.clone())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len({loss.item() for loss in losses}) == 3
    assert torch.equal(weights(trainer), before)
