BIN := .venv/bin

.PHONY: demo test test-slow lint setup

demo: setup
	@scripts/build-image.sh
	@$(BIN)/python examples/sleep_and_wake.py

test: setup
	@QSBX_HOME=.cache/home scripts/build-image.sh
	$(BIN)/pytest -m "not slow" $(if $(K),-k "$(K)")

test-slow: setup
	@QSBX_HOME=.cache/home scripts/build-image.sh
	$(BIN)/pytest -m slow $(if $(K),-k "$(K)")

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup:
	@scripts/setup.sh
