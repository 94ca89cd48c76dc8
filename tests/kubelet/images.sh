# shellcheck shell=bash disable=SC2154
# Builds every image that the test runs, so that it needs no registry.

context=$work/context
binary=$context/dist/$(dpkg --print-architecture)/kube-splice

stage_binary() {
  if [ -z "${KUBE_SPLICE:-}" ]; then
    cargo build --manifest-path "$repo/Cargo.toml" --bin kube-splice
    KUBE_SPLICE=${CARGO_TARGET_DIR:-$repo/target}/debug/kube-splice
  fi
  install -D "$KUBE_SPLICE" "$binary"
  cp -r "$repo/deploy" "$repo/LICENSE" "$context"
}

make_base_system() {
  [ ! -e "$cache/base.tar" ] || return 0
  step "making a Debian base system"
  mmdebstrap --quiet --variant=apt --format=tar --include=socat bookworm "$cache/base.tar.new"
  mv "$cache/base.tar.new" "$cache/base.tar"
}

build_images() {
  # Name resolution may depend on /run, so only the directory that buildah writes to is replaced.
  mount --bind "$work/lib" /var/lib
  export BUILDAH_ISOLATION=chroot STORAGE_DRIVER=overlay
  local buildah=(buildah --root /var/lib/images --runroot /var/lib/images-run) container image
  step "building the images (logs/images.log)"
  {
    # Sandbox, backend and client.
    container=$("${buildah[@]}" from scratch)
    "${buildah[@]}" add "$container" "$cache/base.tar" /
    "${buildah[@]}" config --cmd 'sleep infinity' --env PATH=/usr/local/bin:/usr/sbin:/usr/bin "$container"
    "${buildah[@]}" commit "$container" localhost/base:1

    "${buildah[@]}" run "$container" sh -c 'apt-get update && apt-get install -y --no-install-recommends iptables'
    "${buildah[@]}" copy "$container" "$cache/tools/bin/kube-proxy" /usr/local/bin/
    "${buildah[@]}" commit "$container" localhost/kube-proxy:v1.34.3

    "${buildah[@]}" build --file "$context/deploy/Containerfile" --tag localhost/kube-splice:1 \
      --build-arg BASE_IMAGE=localhost/base:1 --build-arg BINARY=prebuilt --pull-never "$context"

    for image in base:1 kube-proxy:v1.34.3 kube-splice:1; do
      "${buildah[@]}" push "localhost/$image" "docker-archive:$work/${image%:*}.tar:localhost/$image"
    done
  } >"$work/logs/images.log" 2>&1
  step "the image has $(du -m "$work/kube-splice.tar" | cut -f1) MiB unpacked, $(du -m "$binary" | cut -f1) of them the binary"
}
