VERSION := $(shell cat .python-version)
SUITS := -c 'import sys; sys.exit("%d.%d" % sys.version_info[:2] != "$(VERSION)")' 2>/dev/null
BIN := .venv/bin
LAYERS := cli export models offline runtime service
SOURCES := $(sort $(wildcard *.py $(foreach depth,* */* */*/* */*/*/*,$(addsuffix /$(depth).*,$(LAYERS)))))
# A strict editable install links file by file, so it is repeated when the list of files changes.
LINKED := .venv/linked-$(firstword $(shell echo $(filter-out %.pyc,$(SOURCES)) | cksum))

.PHONY: install demo lint test test-slow test-gpu rebuild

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

# WITHIN=seconds takes only a share, which changes from day to day.
test-slow: install .venv/dev
	$(BIN)/pytest -m slow $(if $(WITHIN),--seconds $(WITHIN))

test-gpu: install .venv/dev
	DROPSERVE_REQUIRE_GPU=1 $(BIN)/pytest tests/gpu

# PYTHON=path names an interpreter that is not on the PATH.
.venv/created: $(shell $(BIN)/python $(SUITS) || echo rebuild)
	@for python in $(PYTHON) python$(VERSION) python3; do \
		if $$python $(SUITS); then exec $$python -m venv --clear .venv; fi; \
	done; \
	command -v uv >/dev/null && uv venv --clear --seed --python $(VERSION) .venv && exit; \
	echo "Install Python $(VERSION), or uv, which fetches it, and run make again." >&2; exit 1
	touch $@

$(LINKED): pyproject.toml .venv/created
	$(BIN)/pip install --quiet -e . --config-settings editable_mode=strict
	rm -f .venv/linked-*
	touch $@

.venv/dev: pyproject.toml .venv/created | $(LINKED)
	$(BIN)/pip install --quiet --group dev
	$(BIN)/pip install --quiet --no-deps --group no-deps
	touch $@
