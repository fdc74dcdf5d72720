PYTHON ?= python3
BIN := .venv/bin

# The conformance suite needs Node 22. Without it, the tests that use the npm peers are skipped.
WITH_NODE := PATH="$(CURDIR)/.peers/node/bin:$$PATH"
NPM_PEERS = $(shell export $(WITH_NODE); { npm --version && \
	node -e 'process.exit(+(parseInt(process.versions.node) < 22))'; } >/dev/null 2>&1 && echo .peers/npm/installed)

# Each installs the packages that follow it, into the folder of the rule's target.
NPM_PEER = mkdir -p $(@D) && $(WITH_NODE) npm install --prefix $(@D) --loglevel error --no-package-lock \
	--no-audit --no-fund --ignore-scripts
PIP_PEER = $(BIN)/python -m venv --without-pip $(@D) && $(BIN)/pip --python $(@D) install --quiet \
	--disable-pip-version-check

# Tests start hundreds of processes, and under PYTHONDONTWRITEBYTECODE each would compile the source anew.
PYTEST = $(BIN)/python -m compileall -q gateway adapters tests && $(BIN)/pytest -n 4 --dist worksteal

.PHONY: demo test test-slow lint bench bench-peers ci-peers

demo: .venv/installed
	@$(BIN)/eragate demo

test:
	@$(MAKE) --no-print-directory --jobs 3 .venv/test-installed .peers/sdk1/installed
	$(PYTEST) -m 'not slow'

test-slow:
	@$(MAKE) --no-print-directory --jobs 3 .venv/test-installed .peers/sdk1/installed $(NPM_PEERS)
	$(PYTEST) -m slow

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/test-installed
	$(BIN)/python -m tests.bench $(ARGS)

# The proxies that the benchmark compares eragate with, where they are installed.
bench-peers: .peers/fastmcp/installed .peers/bridges/installed .peers/mcpg/installed

# Clients, servers and installers that are too large for a first `make test-slow`. Without them, their tests are skipped.
ci-peers: $(patsubst %,.peers/%/installed,agents vendor-agents inspector apps fastmcp sdk1.9 ts2 servers git-old git-new installers junit)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo 'eragate needs Python 3.11 or newer. Name one: make PYTHON=python3.11' >&2; exit 2; }
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	@touch $@

# pip would compile on one core.
.venv/test-installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --no-compile --editable '.[test]'
	@$(BIN)/python -m compileall -q -j 0 .venv/lib
	@touch .venv/installed $@

.venv/dev-installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	@touch .venv/installed .venv/test-installed $@

# SDK 1.x and 2.x are one package, so the old one has an environment of its own.
.peers/sdk1/installed: | $(BIN)/pip
	$(PIP_PEER) 'mcp[ws]>=1.30,<2'
	@touch $@

.peers/npm/installed:
	$(NPM_PEER) @modelcontextprotocol/conformance@0.2.0-alpha.12 @modelcontextprotocol/sdk@1
	@touch $@

# opencode's install script only links the binary that suits this processor.
.peers/agents/installed:
	$(NPM_PEER) @google/gemini-cli@0.72 opencode-ai@1.19
	$(WITH_NODE) node .peers/agents/node_modules/opencode-ai/postinstall.mjs
	@touch $@

# So does that of Claude Code.
.peers/vendor-agents/installed:
	$(NPM_PEER) @anthropic-ai/claude-code@2.1 @openai/codex@0.177
	$(WITH_NODE) node $(@D)/node_modules/@anthropic-ai/claude-code/install.cjs
	@touch $@

.peers/inspector/installed:
	$(NPM_PEER) @modelcontextprotocol/inspector@2.12
	@touch $@

.peers/apps/installed:
	$(NPM_PEER) @modelcontextprotocol/ext-apps@2 esbuild
	@touch $@

# This SDK imports a private name that newer versions of pydantic lack.
.peers/sdk1.9/installed: | $(BIN)/pip
	$(PIP_PEER) 'mcp==1.9.4' 'pydantic<2.12'
	@touch $@

.peers/ts2/installed:
	$(NPM_PEER) @modelcontextprotocol/server@2 @modelcontextprotocol/client@2
	@touch $@

.peers/servers/installed:
	$(NPM_PEER) @modelcontextprotocol/server-everything@2026.8.31 \
		@modelcontextprotocol/server-filesystem@2026.8.31
	@touch $@

.peers/git-old/installed: | $(BIN)/pip
	$(PIP_PEER) 'mcp-server-git==2026.1.14' 'mcp<2'
	@touch $@

.peers/git-new/installed: | $(BIN)/pip
	$(PIP_PEER) 'mcp-server-git==2026.10.19'
	@touch $@

.peers/junit/installed: | $(BIN)/pip
	$(PIP_PEER) 'junitparser>=5,<6'
	@touch $@

.peers/installers/installed: | $(BIN)/pip
	$(PIP_PEER) uv pipx
	@touch $@

.peers/fastmcp/installed: | $(BIN)/pip
	$(PIP_PEER) 'fastmcp>=4,<5' uvloop httptools
	@touch $@

.peers/bridges/installed:
	$(NPM_PEER) supergateway mcp-remote
	@touch $@

.peers/mcpg/installed: | $(BIN)/pip
	$(PIP_PEER) 'model-context-protocol-gateway==0.1.0b74'
	@touch $@
