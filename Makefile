PYTHON ?= python3
BIN := .venv/bin
SOURCES := $(sort $(wildcard *.py $(addsuffix /*.*,cli export export/* models offline runtime runtime/* service)))
# A strict editable install links file by file, so it is repeated when the list of files changes.
LINKED := .venv/linked-$(firstword $(shell echo $(filter-out %.pyc,$(SOURCES)) | cksum))

.PHONY: install demo lint test test-slow test-gpu

install: $(LINKED)

demo: install
	$(BIN)/dropserve demo

lint: install .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p dropserve
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest -n 2 --dist loadfile

test-slow: install .venv/dev
	$(BIN)/pytest -m slow

test-gpu: install .venv/dev
	$(BIN)/pytest -m gpu

.venv/created:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet 'pip>=25.1'
	touch $@

$(LINKED): pyproject.toml .venv/created
	$(BIN)/pip install --quiet -e . --config-settings editable_mode=strict
	rm -f .venv/linked-*
	touch $@

.venv/dev: pyproject.toml .venv/created | $(LINKED)
	$(BIN)/pip install --quiet --group dev
	touch $@
