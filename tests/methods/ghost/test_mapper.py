import json
from pathlib import Path

import numpy as np
import pytest
import torch
from pytest import approx
from safetensors import safe_open
from safetensors.torch import load_file

from bcr_core.errors import InputError
from bcr_core.events import Step, run_to_completion
from bcr_core.methods.configs.ghost import MapperConfig, MlpConfig, PreprocessingConfig
from bcr_core.methods.ghost import fit, pairs, ridge
from bcr_core.methods.ghost.mapper import (
    LEGACY_PREPROCESSING,
    MlpMapper,
    RidgeMapper,
    load_mapper,
    save_mapper,
    write_tensors,
)
from bcr_core.methods.ghost.scores import count_answer_changes
from bcr_core.models.loading.catalogue import find_model
from tests.conftest import make_image

RELEASED_DIRECTORY = (
    Path(__file__).parent / "released"
)  # written by `save_mapper` at 267f09b, with their outputs at that commit


def test_solve_ridge_matches_closed_form():
    # Centred inputs -1 and 1, outputs -2 and 2, λ = 0.3: the slope is 4 / 2.3.
    mapper = ridge.solve_ridge(
        torch.tensor([[0.0], [2]]), [torch.tensor([[[1.0]]]), torch.tensor([[[5.0]]])], 0.3, 0.3, rank=1
    )
    assert mapper(torch.tensor([[2.0]])).item() == approx(3 + 4 / 2.3)
    start = torch.tensor([7.0])
    assert mapper.predict_near(start, start, torch.tensor([[9.0]])).item() == 9


def test_fit_ridge_regularises_noise_more_than_signal(tmp_path):
    """Each image's versions are duplicates, so an ungrouped split would reward memorisation."""
    torch.manual_seed(0)
    embeddings = torch.randn(40, 8).repeat_interleave(2, 0)
    noise = torch.randn(40, 30).repeat_interleave(2, 0)
    signal = embeddings @ torch.randn(8, 30)
    std_ratios = []
    for tokens in (signal, noise):
        paths = [tmp_path / f"{index}.safetensors" for index in range(80)]
        for path, embedding, image_tokens in zip(paths, embeddings, tokens, strict=True):
            write_tensors(path, {"embedding": embedding, "tokens": image_tokens.view(5, 6)})
        mapper = ridge.fit_ridge([paths[index : index + 2] for index in range(0, 80, 2)], MapperConfig())
        std_ratios.append(mapper(embeddings).std(0).mean() / tokens.std(0).mean())
    assert std_ratios[0] > 0.95 and std_ratios[1] < 0.2


def test_fit_ridge_regularises_layout_independently(tmp_path):
    torch.manual_seed(0)
    embeddings = torch.randn(60, 8)
    pooled = embeddings @ torch.randn(8, 6)
    noise = 20 * torch.randn(60, 5, 6)
    paths = [tmp_path / f"{index}.safetensors" for index in range(60)]
    for path, embedding, image_tokens, layout in zip(paths, embeddings, pooled, noise, strict=True):
        write_tensors(path, {"embedding": embedding, "tokens": image_tokens + layout - layout.mean(0)})
    mapper = ridge.fit_ridge([[path] for path in paths], MapperConfig())
    predicted = mapper(embeddings)
    assert (predicted.mean(1) - pooled).std() < 0.02 * pooled.std()
    assert (predicted - mapper.mean).std(1).mean() < 0.15 * noise.std()


def test_count_answer_changes_matches_known_counts():
    # Columns: same answer, correct answer, correct direction, wrong direction, no change.
    start = torch.tensor([[1.0, -2, 3, -1, 2]])
    end = torch.tensor([[2.0, 1, -1, 4, -2]])
    mapped = torch.tensor([[5.0, 0.5, 2, -3, 2]])
    assert count_answer_changes(start, end, mapped) == {"differing": 4, "right": 1, "right_way": 2}


def test_solve_ridge_limits_size_to_rank():
    mapper = ridge.solve_ridge(torch.randn(300, 200), [torch.randn(300, 2, 3)], 1.0, 1.0, rank=16)
    assert mapper.examples.shape == (16, 2, 3)


def test_mlp_forward_equals_concatenated_input():
    mapper, embeddings = MlpMapper(3, 4, 5, 6, context_width=7), torch.randn(2, 3)
    concatenated = torch.cat([embeddings[:, None].expand(2, 4, 3), mapper.context.expand(2, 4, 7)], -1)
    torch.testing.assert_close(mapper(embeddings), mapper.rest(mapper.first(concatenated)))


@pytest.mark.parametrize("kind", ["ridge", "mlp"])
def test_load_mapper_reproduces_released_outputs(kind):
    expected = {
        name: torch.tensor(value)
        for name, value in json.loads((RELEASED_DIRECTORY / f"{kind}.json").read_text()).items()
    }
    mapper = load_mapper(str(RELEASED_DIRECTORY / f"{kind}.safetensors"))
    assert (mapper.kind, mapper.embedder, mapper.victim) == (kind, "an/embedder", "smolvlm-256m-single")
    assert mapper.preprocessing == LEGACY_PREPROCESSING
    torch.testing.assert_close(mapper(expected["embeddings"]), expected["tokens"])
    torch.testing.assert_close(mapper.predict_near(*expected["embeddings"], expected["tokens"][1]), expected["near"])


def test_mapper_rejects_other_victims_and_formats(tmp_path):
    mapper = MlpMapper(3, 4, 5, 6, context_width=7)
    mapper.embedder, mapper.victim = "clip", "llava"
    save_mapper(mapper, path := tmp_path / "m.safetensors")
    loaded = load_mapper(str(path))
    assert torch.equal(loaded(torch.ones(1, 3)), mapper(torch.ones(1, 3)))
    with pytest.raises(InputError, match="from clip to llava"):
        loaded.check_victim("qwen")
    write_tensors(path, mapper.state_dict(), format="2", kind="mlp", embedder="clip", victim="llava")
    with pytest.raises(InputError, match="format 2"):
        load_mapper(str(path))
    path.write_text("words")
    with pytest.raises(InputError, match="not a mapper"):
        load_mapper(str(path))


def test_augment_image_returns_original_flip_and_crops():
    image = make_image(100, 60)
    original, mirrored, *crops = (pairs.augment_image(image, version, "seed", (0.4, 0.8)) for version in range(4))
    assert original == image and np.array_equal(mirrored, np.asarray(image)[:, ::-1])
    assert crops[0] != crops[1] and all(40 <= crop.width <= 80 for crop in crops)
    assert crops[0] == pairs.augment_image(image, 2, "seed", (0.4, 0.8))


@pytest.fixture
def create_trainer(ghost_checkpoints, save_tiny_model, tmp_path):
    spec, images = find_model(save_tiny_model("smolvlm-256m-single")), sorted((ghost_checkpoints / "photos").iterdir())
    return lambda name, **options: fit.MapperTrainer(
        spec, images, tmp_path / name / "m", str(ghost_checkpoints / "clip"), MapperConfig(**options)
    )


def test_fit_mapper_excludes_held_out_images(create_trainer, monkeypatch):
    splits = {}
    original_fit, original_evaluate = fit.fit_ridge, fit.evaluate_mapper
    monkeypatch.setattr(
        fit, "fit_ridge", lambda images, config: original_fit(splits.setdefault("training", images), config)
    )
    monkeypatch.setattr(
        fit, "evaluate_mapper", lambda *args: splits.update(held_out=args[2]) or original_evaluate(*args)
    )
    trainer = create_trainer("a")
    trainer.image_paths += trainer.image_paths[:1]
    scores = run_to_completion(trainer.fit_mapper())
    training, held_out = ({pair.name[:24] for pair in pairs.flatten_pairs(splits[split])} for split in splits)
    assert (len(training), len(held_out), training & held_out) == (10, 2, set())
    assert (scores["photos"], scores["pairs"], scores["held_out"]) == (10, 40, 2)
    assert scores["error"] < 0.7 * scores["error_of_mean"] and load_mapper(str(trainer.output_path)).kind == "ridge"


def test_mapper_file_stores_config_and_preprocessing(create_trainer):
    preprocessing = PreprocessingConfig(side=64)
    trainer = create_trainer("a", preprocessing=preprocessing)
    assert trainer.cache_directory != create_trainer("a").cache_directory
    run_to_completion(trainer.fit_mapper())
    assert load_mapper(str(trainer.output_path)).preprocessing == preprocessing
    with safe_open(trainer.output_path, "pt") as file:
        assert MapperConfig.model_validate_json(file.metadata()["config"]) == trainer.config


def test_fit_mapper_rejects_error_above_baseline(create_trainer, monkeypatch):
    def fit_biased_mapper(images, config):
        fitted = ridge.fit_ridge(images, config)
        return RidgeMapper(fitted.centre, fitted.weights, fitted.mean + 10 * fitted.mean.std(), fitted.examples)

    monkeypatch.setattr(fit, "fit_ridge", fit_biased_mapper)
    trainer = create_trainer("a", versions=1)
    trainer.output_path.parent.mkdir()
    trainer.output_path.write_text("previous mapper")
    with pytest.raises(InputError, match="not below that of the mean"):
        run_to_completion(trainer.fit_mapper())
    assert trainer.output_path.read_text() == "previous mapper"


def test_fit_mapper_resumes_to_identical_weights(create_trainer, monkeypatch):
    mlp = MlpConfig(epochs=4, hidden_width=32, context_width=8)
    monkeypatch.setattr(fit.MapperTrainer, "_check_scores", lambda *_: None)  # four steps do not reach the mean
    uninterrupted, interrupted = (create_trainer(name, kind="mlp", mlp=mlp, versions=1) for name in "ab")
    events = []
    run_to_completion(uninterrupted.fit_mapper(), events.append)
    errors = [event.terms["error"] for event in events if isinstance(event, Step)]
    assert errors[-1] < errors[0]
    next(event for event in interrupted.fit_mapper() if isinstance(event, Step) and event.number == 3)
    monkeypatch.setattr(pairs, "load_image", None)  # the pairs are cached
    events.clear()
    run_to_completion(interrupted.fit_mapper(), events.append)
    assert [event.number for event in events if isinstance(event, Step)] == [3, 4]
    torch.testing.assert_close(load_file(uninterrupted.output_path), load_file(interrupted.output_path))
