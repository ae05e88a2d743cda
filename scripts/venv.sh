# Sourced by the other scripts. Creates and activates a virtual environment with zmr and the extras in $EXTRAS.
# $PYTHON selects the interpreter, and $VENV the directory (default: .venv in the project's root).
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

VENV=${VENV:-$PWD/.venv}
EXTRAS=${EXTRAS:-test}

is_supported_python() {
    "$1" -c 'import sys; sys.exit(sys.version_info < (3, 14))' 2>/dev/null
}

find_python() {
    local candidate directory
    for candidate in ${PYTHON:-python$(<.python-version) python3.15 python3 python}; do
        # In the project's root, pyenv's shims fail unless the version in .python-version is installed.
        for directory in . /; do
            if (cd "$directory" && is_supported_python "$candidate" && "$candidate" -c 'import sys; print(sys.executable)'); then
                return
            fi
        done
    done
    echo "zmr needs Python 3.14 or later: install it, or set PYTHON to its path." >&2
    exit 2
}

describe_compilers() {
    if "$VENV/bin/python" -c 'import sys; sys.exit(sys.version_info < (3, 15))'; then
        echo "On Python 3.15, pip builds lz4, cityhash and orjson from source. That needs a C compiler (cc)," >&2
        echo "a C++ compiler (c++) and Rust (cargo). Python 3.14 needs no compiler." >&2
    fi
}

if [ ! -x "$VENV/bin/pip" ] || ! is_supported_python "$VENV/bin/python"; then
    python=$(find_python)
    echo "Creating a virtual environment in $VENV with $python" >&2
    rm -f "$VENV"/bin/python* "$VENV"/installed-*  # Stale files of an older Python.
    "$python" -m venv "$VENV"
fi

installed_marker="$VENV/installed-$EXTRAS"
if ! cmp -s pyproject.toml "$installed_marker"; then
    echo "Installing zmr[$EXTRAS]" >&2
    describe_compilers
    if ! "$VENV/bin/pip" install --quiet --disable-pip-version-check --editable ".[$EXTRAS]" >&2; then
        echo "Installing zmr[$EXTRAS] failed." >&2
        describe_compilers
        exit 2
    fi
    cp pyproject.toml "$installed_marker"
fi
export PATH="$VENV/bin:$PATH"
unset PYTHONDONTWRITEBYTECODE  # The install is editable, so each process would compile zmr again.
