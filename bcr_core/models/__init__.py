"""Vision-language models: the catalogue, one adapter per family, and inference."""
