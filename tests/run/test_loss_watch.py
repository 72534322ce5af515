"""What a node reads of the loss in its job's output."""

import pytest

from orchestrator.node.protocol.loss import Divergence, Loss, overall
from orchestrator.node.supervise.job.loss_watch import LossWatch


def read(lines, apart=1.0, **options):
    watch = LossWatch(**options)
    for number, line in enumerate(lines):
        watch.add(100 + number * apart, 1, f"{line}\n".encode())
    return watch.review()


def steps(template, first, last):
    return [template.format(step) for step in range(first, last + 1)]


@pytest.mark.parametrize(
    ("template", "diverges"),
    [
        ("step {} loss nan", True),
        ("step {}/100 loss: -inf", True),
        ("{{'loss': 'nan', 'grad_norm': 'nan'}}", True),
        ("{{'loss': 0.0, 'grad_norm': nan, 'epoch': 1.0}}", True),
        (" iteration {}/ 10 | lm loss: NAN | number of nan iterations: 1 |", True),
        ("\rEpoch 0:  40%|####      | {}/100 [01:20<02:00,  2.00s/it, train_loss=nan.0]", True),
        ("\rEpoch 0:  40%|####      | {}/100 [01:20<02:00,  2.00s/it, train_loss_step=nan.0]", True),
        ("\rSteps:  40%|####      | {}/100 [01:20<02:00,  2.00s/it, lr=1e-5, step_loss=nan]", True),
        ("\r1|{0}|Loss: nan:  40%|####      | {0}/100 [01:20<02:00,  2.00s/it]", True),
        ("Training epoch 0, iteration {}/99 | lr: 1e-5 | reduced_train_loss: nan", True),
        ("Train Epoch: 1 [{}00/60000 (1%)]\tLoss: nan", True),
        ("Train: 0 [ {}/1251 (  0%)]  Loss: nan (nan)  Time: 0.3s", True),
        ("01/01 10:00:00 - mmengine - INFO - Epoch(train)  [1][ {}/500]  lr: 1e-3  loss: nan", True),
        ("2025-01-01 10:00:00 INFO epoch 1 batch {} loss=nan", True),
        ("{}/100 [====>....] - ETA: 1s - loss: nan - accuracy: 0.1", True),
        ("2025-01-01 10:00:00 INFO epoch 1 validation batch {} loss=nan", False),
        ("Epoch {}, validation: mean loss nan", False),
        ("\rEpoch 0:  40%|####      | {}/100 [01:20<02:00,  2.00s/it, val_loss_step=nan.0]", False),
        (" iteration {}/ 10 | lm loss: 1.1E+01 | number of nan iterations: 3 |", False),
        ("{{'loss': 1.5, 'grad_norm': nan}}", False),
        ("{{'eval_loss': nan}}", False),
        ("step {} val_loss nan", False),
        ("step {} loss 1.5 eval loss nan", False),
        ("Validation: step {} loss nan", False),
        ("[eval] step {} loss nan", False),
        ("loss info follows; the loss nanny is on", False),
    ],
)
def test_only_a_training_loss_diverges(template, diverges):
    loss = read(["step 1 loss 2.0", *steps(template, 2, 6)])
    assert loss.is_diverged == diverges


def test_it_takes_five_steps_in_a_row_however_many_ranks_print_each():
    by_eight_ranks = [line for line in steps("step {} loss nan", 2, 5) for _ in range(8)]
    assert not read(["step 1 loss 2", *by_eight_ranks]).divergence
    assert not read(["step 1 loss 2", *by_eight_ranks, "step 6 loss 2", "step 7 loss nan"]).divergence
    assert not read(["loss 2", *["loss nan"] * 8], apart=0.001).divergence

    loss = read(["step 1 loss 2", *steps("step {} loss nan", 2, 9)])
    assert loss == Loss(finite_step=1, finite_at=100, nan_at=101, divergence=Divergence(step=2, noticed_step=6))


def test_a_loss_may_recover_unless_the_attempt_ends_with_it():
    lines = [*steps("step {} loss inf", 1, 5), "step 6 loss 2"]
    assert read(lines).divergence.describe() == "the loss became infinite at step 1, and has recovered since"
    assert read(lines, ends_at_divergence=True).is_diverged


def test_a_finite_average_beside_a_nan_gradient_shows_no_step_to_be_sound():
    lines = ["{'loss': 2.0, 'grad_norm': 1.0, 'step': 10}", "{'loss': 1.2, 'grad_norm': nan, 'step': 20}"]
    assert read(lines).finite_step == 10


def test_a_line_may_come_in_pieces_between_another_streams():
    watch = LossWatch()
    for stream, data in ((1, b"step 7 lo"), (2, b"noise\n"), (1, b"ss 1."), (1, b"5\n")):
        watch.add(100, stream, data)
    assert watch.review().finite_step == 7


def test_a_rank_that_prints_only_the_steps_that_it_skips_does_not_speak_for_the_job():
    skipping = read([f"step {step} loss nan, skipped" for step in (10, 200, 3000, 4000, 5000)])
    logging = read(["step 5001 loss 1.5"])
    assert overall([skipping, logging, None]) == logging
    assert overall([skipping, None]) == skipping


def test_a_flood_gives_its_newest_step():
    assert read(steps("step {} loss 1.5", 1, 2000)).finite_step == 2000


def test_a_nan_that_is_far_from_the_end_of_a_flood_is_seen():
    lines = [*steps("step {} loss 1.5", 1, 900), *steps("step {} loss NaN", 901, 905)]
    loss = read([*lines, *["eval loss 2.0"] * 200])
    assert (loss.finite_step, loss.divergence.step) == (900, 901)


@pytest.mark.parametrize(
    "rest", [steps("step {} loss nan", 306, 1500), steps("step {} loss 1.5", 306, 1500), ["across"] * 1500]
)
def test_the_first_nan_of_a_burst_is_named_whatever_follows(rest):
    loss = read([*steps("step {} loss 1.5", 1, 300), *steps("step {} loss nan", 301, 305), *rest])
    assert loss.divergence.step == 301


@pytest.mark.parametrize("other", ["eval batch loss 0.5", "a sample's loss is high", f"loss {'x' * 1000}"])
def test_single_nans_do_not_add_up_though_a_flood_hides_the_steps_between(other):
    watch = LossWatch()
    for step in range(1, 20):
        lines = [f"step {step} loss nan"] if step % 2 else [*[other] * 100, f"step {step} loss 1.5", *[other] * 600]
        for line in lines:
            watch.add(100 + step, 1, f"{line}\n".encode())
        assert not watch.review().divergence
