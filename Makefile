BIN := .venv/bin
PYTEST := $(BIN)/pytest --maxprocesses 4 --dist worksteal $(if $(K),-k "$(K)")
# These tests often wait, so it takes one more worker than there are cores to keep those busy.
QUICK := -n $$(($$(nproc) + 1)) -m "not slow and not kvm"

.PHONY: demo bench test test-slow test-kvm test-qemu-10 lint generate setup setup-integrations

demo:
	@scripts/setup.sh demo
	@scripts/build-image.sh
	@$(BIN)/python examples/sleep_and_wake.py

bench: setup
	@QSBX_HOME=.cache/bench/home scripts/build-image.sh
	@QSBX_HOME=.cache/bench/home scripts/build-image.sh data
	@QSBX_HOME=.cache/bench/home $(BIN)/python scripts/bench.py

test: setup
	@QSBX_HOME=.cache/home scripts/build-image.sh
	$(PYTEST) $(QUICK)

test-slow: setup-integrations
	@scripts/setup.sh slow
	@scripts/unpack-qemu.sh >/dev/null
	@QSBX_HOME=.cache/full scripts/build-image.sh full
	@QSBX_HOME=.cache/data scripts/build-image.sh data
	@QSBX_HOME=.cache/home scripts/build-image.sh
	$(PYTEST) -n auto -m "slow and not kvm"

test-kvm: setup
	@QSBX_HOME=.cache/home scripts/build-image.sh
	@$(BIN)/python scripts/kvm_tests.py $(if $(K),-k "$(K)")

test-qemu-10: setup
	@QSBX_HOME=.cache/home scripts/build-image.sh
	qemu=$$(scripts/unpack-qemu.sh) && QSBX_QEMU=$$qemu $(PYTEST) $(QUICK)

lint: setup-integrations
	@scripts/setup.sh node
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	npm run --silent lint

generate: setup-integrations
	$(BIN)/python scripts/generate_facades.py
	$(BIN)/python scripts/generate_reference.py
	$(BIN)/python -m tests.support.surface

setup:
	@scripts/setup.sh

# The agent frameworks, which `make test` does without.
setup-integrations: setup
	@cmp -s pyproject.toml .venv/installed-integrations.toml || { \
		echo "Installing the agent frameworks into .venv" && \
		$(BIN)/pip install --quiet --editable '.[dev,dev-integrations]' && \
		cp pyproject.toml .venv/installed-integrations.toml; }
