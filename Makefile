BIN := .venv/bin
PYTEST := $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal $(if $(K),-k "$(K)")

.PHONY: demo test test-slow lint setup

demo: setup
	@scripts/build-image.sh
	@$(BIN)/python examples/sleep_and_wake.py

test: setup
	@QSBX_HOME=.cache/home scripts/build-image.sh
	$(PYTEST) -m "not slow"

test-slow:
	@scripts/setup.sh slow
	@QSBX_HOME=.cache/full scripts/build-image.sh full
	@QSBX_HOME=.cache/home scripts/build-image.sh
	$(PYTEST) -m slow

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup:
	@scripts/setup.sh
