#!/usr/bin/env bash
# Unpacks Debian's newest packages into FOLDER/root, with all that they need. The machine's own are not touched.
# usage: unpack_debian.sh FOLDER unstable|experimental PACKAGE...
# DEBIAN_MIRROR names a mirror, where apt is not set up with one of Debian's.
set -euo pipefail
folder=$(realpath -m "$1")
root=$folder/root
state=$folder/apt
release=$2
packages=(base-files bash dash coreutils libc-bin "${@:3}")

[ "$(id -u)" = 0 ] || { echo "This needs root, for chroot and mounts." >&2; exit 2; }
mirror=${DEBIAN_MIRROR:-$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | awk '/\/debian\/$/ && !n++')}
[ -n "$mirror" ] || { echo "apt has no mirror of Debian here: set DEBIAN_MIRROR." >&2; exit 2; }

rm -rf "$root" "$state"
mkdir -p "$state"/{lists/partial,archives/partial} "$root"/{dev,proc,sys,tmp}
touch "$state/status"
printf 'deb %s %s main\n' "$mirror" unstable "$mirror" experimental > "$state/sources.list"
apt() {
    apt-get -qq -o Dir::State="$state" -o Dir::State::status="$state/status" -o Dir::Cache="$state" \
        -o Dir::Etc::SourceList="$state/sources.list" -o Dir::Etc::SourceParts=- -o APT::Sandbox::User=root "$@"
}
apt update
apt install --download-only --no-install-recommends --target-release "$release" "${packages[@]}"

for name in bin sbin lib lib64; do
    mkdir -p "$root/usr/$name"
    ln -s "usr/$name" "$root/$name"
done
for package in "$state"/archives/*.deb; do
    dpkg-deb --fsys-tarfile "$package" | tar -x --keep-directory-symlink -C "$root" --exclude './usr/share/doc'
    printf 'Package: %s\nStatus: install ok installed\nVersion: %s\n\n' \
        "$(dpkg-deb --field "$package" Package)" "$(dpkg-deb --field "$package" Version)"
done > "$state/unpacked"
install -D -m 644 "$state/unpacked" "$root/var/lib/dpkg/status"
chroot "$root" ldconfig
rm -r "$state"
