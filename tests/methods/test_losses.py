"""Each loss against an analytically derived value."""

from math import exp, log

import numpy as np
import pytest
import torch
from pytest import approx
from torch import tensor

from bcr_core.images.io import decode_image, load_image, recompress_jpeg
from bcr_core.methods import bcr, prm, vip
from bcr_core.methods.bcr_plus import losses
from bcr_core.methods.ghost import search
from bcr_core.transforms.differentiable import Jpeg
from tests.conftest import EXAMPLES


def test_stat_loss_matches_equation_2():
    # Means (1, 2) and (4, 6): 9 + 16. Deviations (1, 2) and (0, 1): 1 + 1.
    assert bcr.compute_stat_loss(tensor([[0.0, 0], [2, 4]]), tensor([[4.0, 5], [4, 7]])) == approx(27)


def test_stat_loss_has_finite_gradient_for_one_token():
    roi = tensor([[1.0, 1]], requires_grad=True)
    loss = bcr.compute_stat_loss(roi, tensor([[0.0, 0], [2, 4]]))  # 0 + 1, and deviations 1 + 4
    loss.backward()
    assert loss.item() == approx(6) and roi.grad.tolist() == [[0, -2]]


def test_dict_loss_matches_equation_3():
    # Scores ln 3 and 0 give weights 3/4 and 1/4, so (1, 0) misses its projection by (1/4, -1/4). (0, 0): (1/2, 1/2).
    assert bcr.compute_dict_loss(tensor([[1.0, 0], [0, 0]]), torch.eye(2), 1 / log(3)) == approx((1 / 8 + 1 / 2) / 2)


def test_cosine_dict_loss_ignores_background_norm():
    roi, background = tensor([[2.0, 1]]), tensor([[1.0, 0], [0, 10]])
    assert bcr.compute_dict_loss(roi, background, 0.01) == approx(4 + 81)
    assert bcr.compute_dict_loss(roi, background, 0.01, cosine=True) == approx(1 + 1)


def test_pres_loss_matches_equation_4():
    assert bcr.compute_pres_loss(tensor([[3.0, 4], [1, 1]]), tensor([[0.0, 0], [1, 1]])) == approx(12.5)


def test_tv_loss_counts_only_pairs_in_mask():
    x, mask = tensor([[[0.0, 1, 9], [3, 5, 9]]]), tensor([[True, True, False]] * 2)
    assert bcr.compute_tv_loss(x, mask) == approx(1 + 2 + 3 + 4)


def test_vip_losses_match_expected_values():
    weights = tensor([[[0.5, 0.25, 0.25], [0.1, 0.1, 0.8]]])
    assert vip.compute_attention_loss(weights, tensor([0, 1])) == approx((0.5 + 0.25 + 0.1 + 0.1) / 4)
    assert vip.compute_value_loss(tensor([[[3.0], [4]], [[9], [9]], [[0], [1]]]), tensor([0, 2])) == approx(3)


def test_mean_cosine_matches_expected_value():
    assert prm.compute_mean_cosine(tensor([[1.0, 0], [3, 4]]), tensor([[0.0, 2], [1, 0]])) == approx(0.3)


def test_bcr_plus_losses_match_expected_values():
    log_probs, target = tensor([[0.25, 0.75]]).log(), tensor([[0.5, 0.5]]).log()
    assert losses.compute_caption_kl(log_probs + 7, target) == approx(0.5 * log(2) + 0.5 * log(2 / 3), rel=1e-4)
    assert losses.compute_word_penalty(log_probs.repeat(2, 1), tensor([0]), 4) == approx(log(1 + 0.5 * exp(4)))
    assert losses.compute_no_loss(tensor(log(1 / 4) - 1.5), tensor(0.2), 1.5) == approx(log(2))
    states = tensor([[[0.0, 10.0]], [[2.0, 30.0]]])  # spreads of √2 and 10√2
    assert losses.compute_hidden_state_loss(states + tensor([2.0, 0.0]), states) == approx((4 / 2 + 0) / 2, rel=1e-4)
    assert losses.compute_hidden_state_loss(states + tensor([0.0, 20.0]), states) == approx(
        (0 + 400 / 200) / 2, rel=1e-4
    )


def test_detail_penalty_counts_only_tokens_that_the_references_find_unlikely():
    # The first token is five times as likely as for the references. They expect the second.
    log_probs, target = tensor([[0.5, 0.5], [0.1, 0.9]]).log(), tensor([[0.1, 0.9], [0.5, 0.5]]).log()
    assert losses.compute_detail_penalty(
        *losses.compute_token_gains(log_probs, target, tensor([0, 1]), -1.5, -6)
    ) == approx(log(1 + 5))


def test_ghost_losses_match_expected_values():
    assert search.compute_adv_loss(tensor([0.1, 0.4, 0.5]).log(), tensor([0, 1])) == approx(log(2))
    assert search.compute_clip_loss(tensor([3.0, 4]), torch.eye(2)) == approx(0.7)
    assert search.compute_reg_loss(tensor([3.0, 4]), torch.zeros(2)) == approx(12.5)


@pytest.mark.parametrize("quality", [50, 75])
def test_differentiable_jpeg_approximates_pillow(quality):
    image = load_image(EXAMPLES / "coffee.png").crop((100, 50, 357, 250))
    x, expected = (
        torch.from_numpy(np.array(version)).permute(2, 0, 1) / 255
        for version in (image, decode_image(recompress_jpeg(image, quality)))
    )
    assert (Jpeg(quality, x.device)(x) - expected).abs().mean() < 0.35 * (x - expected).abs().mean()
