PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: run test lint examples space

run: $(VENV)/.installed $(VENV)/.parser $(VENV)/.wordnet
	$(BIN)/bcr app

test: $(VENV)/.dev $(VENV)/.parser $(VENV)/.wordnet $(VENV)/.browser
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PYTHONPATH=. $(BIN)/lint-imports --no-cache
	$(BIN)/mypy

examples: $(VENV)/.installed
	$(BIN)/python -m ui.examples

# make space SPACE=USER/bcr-studio
space: $(VENV)/.installed
	$(BIN)/python -m ui.deploy $(SPACE)

# Each mark is written last, so an interrupted set-up starts again.
$(VENV)/.installed: requirements.txt pyproject.toml | $(VENV)/.torch
	$(BIN)/python -m pip install -e .
	touch $@

# The smallest torch that serves this machine: with no GPU, none of CUDA's gigabytes. uv picks it from PyTorch's own
# index. Where that is out of reach, pip's usual build follows.
$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	@echo 'Fetching torch; this takes a few minutes.'
	@$(BIN)/python -m pip install -q uv && grep '^torch' requirements.txt | \
	  $(BIN)/python -m uv pip install --torch-backend auto -r - 2>$(VENV)/torch.log || \
	  echo "No torch came from PyTorch's own index ($(VENV)/torch.log says why), so pip's usual build follows."
	touch $@

$(VENV)/.dev: $(VENV)/.installed
	$(BIN)/python -m pip install -e ".[dev]"
	touch $@

# spaCy's English model, from its makers or else from conda-forge.
$(VENV)/.parser: $(VENV)/.installed
	@{ $(BIN)/python -c "import en_core_web_sm" || $(BIN)/python -m spacy download en_core_web_sm || { \
	  rm -rf $(VENV)/parser && \
	  micromamba create -q -y -p $(abspath $(VENV))/parser -c conda-forge --no-deps spacy-model-en_core_web_sm && \
	  cp -r $$(find $(VENV)/parser -name 'en_core_web_sm*' -prune -type d) \
	    "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')"; }; } >/dev/null 2>&1 && touch $@ || \
	  echo "spaCy's model is missing: $(BIN)/python -m spacy download en_core_web_sm"

# WordNet, from Princeton or else from Debian.
$(VENV)/.wordnet: $(VENV)/.installed
	@{ $(BIN)/python -c "from bcr_core.text.resources import load_wordnet; load_wordnet()" || { \
	  [ "$$(id -u)" = 0 ] && apt-get update -qq && apt-get install -y -qq wordnet-base; }; } >/dev/null 2>&1 && \
	  touch $@ || echo "WordNet is missing: check the network connection, or install the package wordnet-base."

$(VENV)/.browser: $(VENV)/.dev
	command -v chromium || { [ "$$(id -u)" = 0 ] && apt-get update -qq && apt-get install -y -qq chromium; } || \
	  $(BIN)/playwright install chromium
	touch $@
