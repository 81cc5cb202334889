BIN := .venv/bin
READY := .venv/installed

.PHONY: demo test test-browser lint docs test-install
demo: $(READY)
	@$(BIN)/fa-pymc demo

test: $(READY)
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile -m "not browser and not docs"

test-browser: $(READY)
	$(BIN)/pytest -q -m browser

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Builds the manual into site/, and runs the code in it, in the README and in examples/.
docs: $(READY)
	$(BIN)/mkdocs build --strict --config-file .mkdocs.yml
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n 2 -m docs

test-install: $(READY)
	bash .ci/test-install

$(READY): pyproject.toml
	@test -x $(BIN)/python || { python=$$(bash .ci/find-python) && "$$python" -m venv .venv; }
	@echo "Installing into .venv; this takes a minute or two." >&2
	@$(BIN)/python -m pip install --quiet --editable ".[dev]"
	@touch $@
