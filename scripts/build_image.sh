#!/usr/bin/env bash
# Builds the Dockerfile as localhost/headrace-test, with no Docker engine and no registry: buildah
# builds it on a Debian that debootstrap makes. Arguments go to `buildah build`.
set -euo pipefail
cd "$(dirname "$0")/.."
base=localhost/headrace-test-base
export BUILDAH_ISOLATION=chroot

if [ "$(id -u)" != 0 ]; then
  echo "headrace: debootstrap and the image's tests need root" >&2
  exit 1
fi
if [ "$(type -P buildah curl debootstrap ip | wc -l)" != 4 ]; then
  apt-get update
  apt-get install --yes --no-install-recommends buildah curl debootstrap iproute2
fi

if ! buildah inspect --type image "$base" >/dev/null 2>&1; then
  container=$(buildah from scratch)
  trap 'buildah rm "$container" >/dev/null' EXIT
  root=$(buildah mount "$container")
  debootstrap --variant=minbase bookworm "$root"
  rm "$root"/var/cache/apt/archives/*.deb
  # It trusts whom this machine trusts, as it must behind a proxy.
  cp --recursive --parents /usr/local/share/ca-certificates "$root"
  buildah config --env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$container"
  buildah commit --quiet "$container" "$base"
fi

# pip in the build has this shell's settings, and sees the files that they name.
settings=()
for name in PIP_CERT PIP_EXTRA_INDEX_URL PIP_FIND_LINKS PIP_INDEX_URL; do
  [ -z "${!name:-}" ] || settings+=(--build-arg "$name=${!name}")
done
for place in ${PIP_FIND_LINKS:-}; do
  [ ! -d "$place" ] || settings+=(--volume "$place:$place:ro")
done

# Docker's format, since OCI's has no health check.
buildah build --format docker --layers --pull-never --build-arg "BASE=$base" "${settings[@]}" \
  --tag localhost/headrace-test "$@" .
