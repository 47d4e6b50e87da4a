#!/usr/bin/env bash
# Runs a Windows program under the Wine that `make test-windows` has set up in FOLDER. Drive Z: is /.
# usage: wine.sh FOLDER PROGRAM ARGS...      wine.sh FOLDER --stop      ends all that runs under that Wine
set -euo pipefail

if [ "$1" != --unshared ]; then
    exec unshare --mount "$0" --unshared "$(realpath "$1")" "${@:2}"
fi
folder=$2
shift 2

# Wine needs the C library that it was built for, and the programs need to see all the rest of this machine.
mount --bind "$folder/root/usr" /usr
programs=/usr/lib/x86_64-linux-gnu/wine
python=Z:${folder//\//\\}\\python
export WINEPREFIX=$folder/prefix WINEDEBUG=-all WINEPATH="$python;$python\\Scripts;$python\\Library\\bin;$python\\powershell"
# numpy aborts on Wine's own C runtime, so Microsoft's comes first. The rest would install things or open windows.
runtime=$(cd "$folder/python" && echo ucrtbase.dll vcruntime*.dll msvcp*.dll concrt*.dll)
export WINEDLLOVERRIDES="${runtime// /,}=native,builtin;mshtml,winedbg.exe,winemenubuilder.exe="
export LC_ALL=C.UTF-8 KMP_AFFINITY=disabled # torch's OpenMP cannot pin threads under Wine
export POWERSHELL_TELEMETRY_OPTOUT=1 POWERSHELL_UPDATECHECK=Off
unset DISPLAY WAYLAND_DISPLAY PYTHONPATH

if [ "$1" = --stop ]; then
    "$programs/wineserver" --kill || true
    exec "$programs/wineserver" --wait
fi
# If the program itself started Wine's services, they would hold its output open after it has ended.
mkdir -p "$WINEPREFIX"
if (cd / && "$programs/wineserver" --persistent=60) </dev/null &>/dev/null; then
    (cd / && WINEDLLOVERRIDES="$WINEDLLOVERRIDES;mscoree=" "$programs/wine" wineboot) </dev/null &>/dev/null
fi
exec "$programs/wine" "$@"
