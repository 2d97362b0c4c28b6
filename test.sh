#!/usr/bin/env bash
# Installs glassgpt and its development tools into .venv, then lints, type-checks and tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")"
[ -d .venv ] || python3 -m venv .venv
source .venv/bin/activate
pip install --quiet --editable '.[dev]'
ruff check
ruff format --check
scripts=(src/glassgpt/server/explorer/static/*.js)
oxlint --deny-warnings "${scripts[@]}"
oxfmt --check "${scripts[@]}"
lint-imports
mypy
pytest --all-packages "$@"
