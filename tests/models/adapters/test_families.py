"""Every family against its stock processor and stock model."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from bcr_core.attack.loop import run_attack
from bcr_core.attack.perturbation import Perturbation
from bcr_core.attack.surrogate import Surrogate, compute_working_size
from bcr_core.images.boxes import Box
from bcr_core.methods.registry import METHODS
from bcr_core.methods.settings import MethodOptions, parse_settings
from bcr_core.models.answerer import Query
from bcr_core.models.inference import generation, tower
from bcr_core.models.inference.prompt_batch import Turn, create_prompt_batch
from tests.attack_inputs import make_attack_input
from tests.conftest import FAMILIES, make_image

BOX = Box(90, 20, 130, 50)
SIZE = (260, 70)  # wide, so that tiling models have few tiles


@pytest.fixture(params=FAMILIES)
def model(request, load_tiny_model):
    return load_tiny_model(request.param)


def build_stock_inputs(model, image, prompt):
    if model.processor.chat_template:
        content = [{"type": "image", "image": image}, {"type": "text", "text": prompt}]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        return model.processor.apply_chat_template([{"role": "user", "content": content}], **options).to(model.device)
    return model.processor(images=image, text=model.template.format(prompt), return_tensors="pt").to(model.device)


@pytest.mark.parametrize("size", [(640, 200), (181, 500), (31, 40), (333, 257), (1500, 1100)])
def test_views_match_the_stock_processor(model, size):
    """The clean image is uniform, so all content reaches the views through `Surrogate`'s resizing."""
    image, flat = make_image(*size), Image.new("RGB", size, (100, 128, 156))
    views = model.build_views(flat)
    perturbation = Perturbation(flat, [Box(0, 0, *size)], 1.0, compute_working_size(size, views, 1.5), model.device)
    surrogate = Surrogate(model, tower.ImageFeatures(views, None), perturbation)
    x = perturbation.crop_to_tensor(image).to(model.device)
    stock = model.build_views(perturbation.render_image(x)).pixels[surrogate.perturbed_views]
    assert ((surrogate.preprocess_image(x) - stock) * surrogate.std * 255).abs().mean() < 1
    assert ((surrogate.clean_pixels - stock) * surrogate.std * 255).abs().mean() > 10


@pytest.mark.parametrize(("size", "box"), [((640, 300), Box(301, 40, 377, 170)), ((333, 701), Box(20, 330, 200, 399))])
def test_roi_mask_matches_changed_patch_embeddings(model, size, box):
    image = make_image(*size)
    edited = image.copy()
    edited.paste((255, 0, 255), box)
    views = model.build_views(image)
    before, after = (model.embed_patches(version.pixels, views) for version in (views, model.build_views(edited)))
    changed = ((before - after).abs().amax(-1) > 1e-5).cpu()
    margin = int(3 / min(1, *(min(view.x.scale, view.y.scale) for view in views.layout))) + 2
    padded_box = Box(box.x0 - margin, box.y0 - margin, box.x1 + margin, box.y1 + margin)
    assert views.get_roi_mask([box]).any()
    assert changed[views.get_roi_mask([box])].all()
    assert not changed[~views.get_roi_mask([padded_box])].any()


def test_features_equal_the_stock_models(model):
    image, prompt = make_image(*SIZE), "Describe the image."
    inputs, encoded = build_stock_inputs(model, image, prompt), tower.encode_image(model, image)
    input_names = ("pixel_values", "image_sizes", "image_grid_thw", "qformer_input_ids")
    output = model.hf_model.get_image_features(**{name: inputs[name] for name in input_names if name in inputs})
    stock = torch.cat([level[0] for level in [*output.get("deepstack_features", ()), output.pooler_output]], -1)
    assert model.tokenize_prompt(prompt, encoded.views) == inputs["input_ids"][0].tolist()

    def compute_features(tokens):
        return model.apply_connector(tokens, encoded.views, model.tokenize_connector_prompt(prompt))

    torch.testing.assert_close(compute_features(encoded.tokens), stock, atol=2e-4, rtol=1e-3)
    roi = encoded.views.get_roi_mask([BOX])
    view_mask, tokens = roi.any(1), encoded.tokens.clone()
    cache = tower.TokenCache(model, encoded.views, roi[view_mask])
    cache.refresh_all(encoded.views.pixels[view_mask] * 0)
    cache.refresh_all(encoded.views.pixels[view_mask])
    cache.all_tokens[cache.index] = 0  # so that they match only if recomputed
    tokens[view_mask] = cache.compute_tokens(encoded.views.pixels[view_mask]).unflatten(0, (int(view_mask.sum()), -1))
    torch.testing.assert_close(compute_features(tokens), stock, atol=2e-4, rtol=1e-3)


def test_captions_and_p_yes_equal_stock_generate(model):
    image, prompts = make_image(*SIZE), ["Describe this picture.", "Can you see any dog here? Answer yes or no."]
    generations = generation.generate_answers(
        model, tower.encode_image(model, image), [Turn(prompt) for prompt in prompts], [5, 8]
    )
    for prompt, actual, limit in zip(prompts, generations, (5, 8), strict=True):
        options = {"do_sample": False, "output_scores": True, "return_dict_in_generate": True}
        stock = model.hf_model.generate(**build_stock_inputs(model, image, prompt), max_new_tokens=limit, **options)
        assert actual.tokens == stock.sequences[0, -len(stock.scores) :].tolist()
        if model.tokenizer.decode(actual.tokens[:1]).strip() or not model.thinks:
            assert actual.p_yes == pytest.approx(
                float(model.compute_yes_margin(stock.scores[0][0]).sigmoid()), abs=1e-4
            )


def test_packed_logits_equal_the_stock_forward_pass(model):
    image, prompts = make_image(*SIZE), ["Describe it.", "Can you see any dog here?"]
    if model.language_model.config.is_encoder_decoder:
        pytest.skip("encoder-decoder prompts are not packed")
    encoded = tower.encode_image(model, image)
    packed = create_prompt_batch(model, encoded.views, [Turn(prompt) for prompt in prompts]).compute_logits(
        encoded.tokens
    )
    expected = model.hf_model(**build_stock_inputs(model, image, prompts[-1])).logits[0, -1:]
    torch.testing.assert_close(packed[-1], expected, atol=2e-4, rtol=1e-3)


def test_forced_logits_equal_decoded_ones(model):
    encoded = tower.encode_image(model, make_image(*SIZE))
    turns = [generation.build_direct_turn(model, prompt) for prompt in ("Describe it.", "What is this?")]
    tracked_ids = torch.tensor([40, 41], device=model.device)
    generations = generation.generate_answers(
        model, encoded, turns, [4, 6], lambda logits: logits, tracked_ids=tracked_ids
    )
    forced_turns = [replace(t, continuation=tuple(g.tokens[:-1])) for t, g in zip(turns, generations, strict=True)]
    forced = create_prompt_batch(model, encoded.views, forced_turns)
    for logits, decoded in zip(forced.compute_logits(encoded.tokens), generations, strict=True):
        assert logits.argmax(-1).tolist() == decoded.tokens
        assert decoded.p_tracked == pytest.approx(float(logits.softmax(-1)[:, tracked_ids].sum(-1).max()), rel=1e-2)


def test_hidden_states_are_independent_of_batching(model):
    images = [tower.encode_image(model, make_image(*SIZE, seed=seed)) for seed in (0, 1)]
    turns = [
        generation.build_direct_turn(model, prompt, model.tokenize_text(answer))
        for prompt, answer in (("Describe it.", " a dog"), ("What is it?", ""))
    ]

    def compute_states(turns, encoded):
        batch = create_prompt_batch(model, encoded.views, turns)
        return batch.compute_output(
            batch.compute_features(encoded.tokens), state_depths=(2 / 6, 3 / 6, 4 / 6, 5 / 6)
        ).states

    for turn, batched in zip(turns, compute_states(turns, images[0]), strict=True):
        (first,), (second,) = (compute_states([turn], encoded) for encoded in images)
        assert batched.shape[1] == 4 and len(batched) > len(turn.continuation) and not torch.equal(first, second)
        torch.testing.assert_close(batched, first, atol=1e-3, rtol=1e-3)


def test_answers_are_independent_of_batching(model, monkeypatch):
    monkeypatch.setattr("bcr_core.models.responses.MAX_THINKING_TOKENS", 3)
    judge = generation.AdapterAnswerer(model)
    images = [judge.encode_image(make_image(*size, seed)) for seed, size in enumerate([SIZE, SIZE[::-1], SIZE])]
    queries = [Query("Describe it.", 3), Query("Can you see any dog here?"), Query("What is this?", 7)]
    batched = judge.answer_queries(images, queries)
    assert len({row[1].p_yes for row in batched}) == len(images)
    for image, row in zip(images, batched, strict=True):
        for query, answer in zip(queries, row, strict=True):
            ((unbatched,),) = judge.answer_queries([image], [query])
            assert (answer.text, answer.p_yes) == (unbatched.text, pytest.approx(unbatched.p_yes, abs=1e-4))


def test_checkpointing_preserves_gradient_and_reduces_memory(model, monkeypatch):
    views = model.build_views(make_image(*SIZE))
    batch = create_prompt_batch(model, views, [Turn("Describe it.", continuation=(40, 41))])

    def compute_gradient_and_saved_bytes():
        pixels, saved = views.pixels.clone().requires_grad_(), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes) or t, lambda t: t):
            tokens = tower.compute_output_tokens(model, views, pixels).unflatten(0, (len(pixels), -1))
            (logits,), (states,) = batch.compute_output(
                batch.compute_features(tokens), state_depths=(2 / 6, 3 / 6, 4 / 6, 5 / 6)
            )
        return torch.autograd.grad(logits.square().mean() + states.square().mean(), pixels)[0], sum(saved)

    baseline, baseline_bytes = compute_gradient_and_saved_bytes()
    monkeypatch.setattr(model, "activation_budget_gb", 0)
    checkpointed, checkpointed_bytes = compute_gradient_and_saved_bytes()
    torch.testing.assert_close(checkpointed / baseline.abs().max(), baseline / baseline.abs().max(), atol=1e-3, rtol=0)
    assert checkpointed_bytes < 0.8 * baseline_bytes


def test_every_method_decreases_loss(model, monkeypatch):
    monkeypatch.setattr("bcr_core.models.responses.MAX_THINKING_TOKENS", 3)
    attack_input = make_attack_input(model, make_image(*SIZE), [BOX])
    for method in (name for name, entry in METHODS.items() if entry.steps):
        is_bcr_plus = method == "bcr-plus"  # its first step has one term, and its prompts cycle every four steps
        settings = parse_settings(
            model.spec, method, MethodOptions(steps=6 if is_bcr_plus else 3, step_size=0.003, reach="model")
        )
        losses = [
            sum(step.terms.values())
            for step in run_attack(METHODS[method].load_implementation()(attack_input, settings))
        ]
        assert np.isfinite(losses).all(), method
        assert losses[-1] < losses[1 if is_bcr_plus else 0], method
