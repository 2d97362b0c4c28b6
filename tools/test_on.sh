#!/usr/bin/env bash
# Runs the tests that need no torch on an emulated system. This checks results, never speed.
#
#   tools/test_on.sh SYSTEM FOLDER [PYTEST ARGUMENT...]
#
#   arm          Arm Linux under QEMU, on a Neoverse N1
#   arm-no-dot   the same on a Cortex-A72, which has no dot product
#   windows      Windows' Python under Wine
#
# It needs root on x86-64 Debian 12 and, for Windows, micromamba. The system is installed in FOLDER on first use.
# Tests read published models from the Hugging Face cache, offline, so run ./test.sh once before.
set -euo pipefail
[[ $# -ge 2 && $1 =~ ^(arm|arm-no-dot|windows)$ ]] || { sed -n '2,/^set/s/^# \?//p' "$0" >&2; exit 2; }
system=$1 root=$(realpath -m "$2")/${1%%-*} project=$(realpath "$(dirname "$0")/..")
models=${HF_HUB_CACHE:-${HF_HOME:-$HOME/.cache/huggingface}/hub}
shift 2

# bootstrap SUITE [OPTION...] unpacks a Debian system in $root.
bootstrap() {
    apt-get update -qq
    apt-get install -y -qq --no-install-recommends mmdebstrap qemu-user-static >/dev/null
    rm -rf "$root" && mkdir -p "$root"
    mmdebstrap --quiet "${@:2}" "$1" "$root"
}

# install_wheels TARGET [PIP ARGUMENT...] installs what glassgpt and its tests import, but not glassgpt.
install_wheels() {
    cmp -s "$project/pyproject.toml" "$root/installed.toml" && return
    python3 -m pip install --quiet --upgrade --python-version 3.11 --only-binary :all: --target "$@" \
        "$project[serve,gguf,parquet]" pytest pytest-timeout hypothesis httpx jsonschema openai pandas transformers
    rm -r "$1"/glassgpt*
    cp "$project/pyproject.toml" "$root/installed.toml"
}

# test_on_arm CPU FEATURES [PYTEST ARGUMENT...]
test_on_arm() {
    [ -e "$root/installed.toml" ] ||
        bootstrap bookworm --variant extract --arch arm64 --include python3.11,libstdc++6,libgomp1,libzstd1
    rm -f "$root/dev/ptmx"  # QEMU would prefer it to the host's, and it opens no terminal
    install_wheels "$root/wheels" --platform=manylinux_2_{17,27,28,31,34}_aarch64
    # Tests start sys.executable, so that has to be a program that the host can run.
    printf '#!/bin/sh\nexec qemu-aarch64-static -0 "$0" "$QEMU_LD_PREFIX/usr/bin/python3.11" "$@"\n' >"$root/python"
    chmod +x "$root/python"
    export QEMU_CPU=$1 QEMU_LD_PREFIX=$root PYTHONHOME=$root/usr PYTHONPATH=$project/src:$root/wheels
    export NUMBA_CPU_NAME=$1 NUMBA_CPU_FEATURES=$2  # LLVM would read the host's /proc/cpuinfo
    export GLASSGPT_CACHE=$root/cache HF_HUB_OFFLINE=1
    cd "$project"
    # These would take hours: running published models, as the manual does, and compiling everything again.
    exec "$root/python" -m pytest --timeout 3600 \
        --tiny-only --ignore tests/manual -k "not another_target and not two_first_runs" "${@:3}"
}

test_on_windows() {
    if [ ! -e "$root/installed.toml" ]; then
        bootstrap trixie --variant apt --include wine,wine64  # Debian 12's own Wine is too old
        micromamba create --quiet --yes --prefix "$root/python" --platform win-64 --channel conda-forge python=3.11
    fi
    # pip goes by the host for what is needed on Windows only.
    install_wheels "$root/python/Lib/site-packages" --platform win_amd64 --no-compile colorama tzdata
    # Wine sees $root as drive Z:. The mounts end with the run.
    exec unshare --mount bash -ec '
        mount --rbind /dev "$1/dev" && mount -t proc proc "$1/proc"
        mount --mkdir --bind "$2" "$1/project" && mount --mkdir --bind "$3" "$1/models"
        exec chroot "$1" env -i -C /project HOME=/root PATH=/usr/bin LANG=C.UTF-8 \
            WINEDEBUG=-all WINEDLLOVERRIDES="mscoree,mshtml=;ucrtbase=n,b" \
            PYTHONPATH=Z:/project/src HF_HUB_CACHE=Z:/models HF_HUB_OFFLINE=1 \
            wine /python/python.exe -m pytest "${@:4}"' wine "$root" "$project" "$models" "$@"
}

case $system in
arm) test_on_arm neoverse-n1 +neon,+dotprod "$@" ;;
arm-no-dot) test_on_arm cortex-a72 +neon "$@" ;;
windows) test_on_windows "$@" ;;
esac
