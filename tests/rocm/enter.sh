#!/usr/bin/env bash
# Runs a command on the SIMULATED AMD machine, which also has the working folder. It serves as a --launcher.
# usage: enter.sh ROOT HARDWARE [NAME=VALUE...] COMMAND...      HARDWARE is a folder that hardware.py has written.
set -euo pipefail

if [ "$1" != --unshared ]; then
    exec unshare --mount "$0" --unshared "$@"
fi
root=$2
hardware=$3
shift 3

bind() {
    if [ -d "$1" ]; then mkdir -p "$root$2"; elif [ ! -e "$root$2" ]; then touch "$root$2"; fi
    mount --bind "$1" "$root$2"
}
bind "$hardware/sys" /sys
bind "$hardware/dev" /dev
bind /sys/devices/system /sys/devices/system
for device in null zero urandom; do bind "/dev/$device" "/dev/$device"; done
mount -t proc proc "$root/proc"
bind "$hardware/cmdline" /proc/cmdline
mount -t tmpfs tmpfs "$root/tmp"
bind "$PWD" "$PWD"
exec chroot "$root" env --chdir "$PWD" --unset PYTHONPATH PATH=/usr/local/bin:/usr/bin LD_PRELOAD=/driver.so "$@"
