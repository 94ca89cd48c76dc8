# shellcheck shell=bash disable=SC2154
# Keeps the kubelet away from the machine. All that it starts ends with the PID namespace.

# A cgroup namespace only changes the view, so it is rooted in new cgroups, which are removed afterwards.
in_own_namespaces() {
  local controllers path group groups=() status=0
  if [ -e /sys/fs/cgroup/cgroup.controllers ]; then
    # A version 2 cgroup that holds processes, as ours does, can't pass controllers on.
    groups=("/sys/fs/cgroup/kube-splice-test.$$")
  else
    while IFS=: read -r _ controllers path; do
      controllers=${controllers#name=}
      groups+=("/sys/fs/cgroup/${controllers:-unified}${path%/}/kube-splice-test.$$")
    done </proc/self/cgroup
  fi
  mkdir "${groups[@]}"
  # Let Ctrl-C end the namespaces, and not the removal below.
  trap : INT TERM
  (
    for group in "${groups[@]}"; do
      if [[ $group = /sys/fs/cgroup/cpuset/* ]]; then
        cat "$group/../cpuset.cpus" >"$group/cpuset.cpus"
        cat "$group/../cpuset.mems" >"$group/cpuset.mems"
      fi
      echo "$BASHPID" >"$group/cgroup.procs"
    done
    exec unshare --net --mount --pid --cgroup --uts --ipc --fork --mount-proc --kill-child "$@"
  ) || status=$?
  eventually remove_cgroups "${groups[@]}"
  return "$status"
}

remove_cgroups() {
  local group
  for group; do
    [ ! -d "$group" ] || find "$group" -depth -type d -delete || return
  done
}

seal_off_the_machine() {
  mount -t tmpfs tmpfs /run
  mount --bind "$work/lib" /var/lib
  mount --bind "$work/logs" /var/log
  hostname node1
  mount_own_sys
  # The kubelet insists on these values and would set them for the whole kernel.
  mount --bind /proc/sys/net /proc/sys/net
  mount --rbind /proc/sys /proc/sys
  mount -o remount,bind,ro /proc/sys
  local setting stand_in
  for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    stand_in=$(mktemp -p /run)
    echo "${setting#*=}" >"$stand_in"
    mount --bind "$stand_in" "/proc/sys/${setting%=*}"
  done
  mount --make-rshared /
}

mount_own_sys() {
  local controllers directory kind
  kind=$(stat --file-system --format=%T /sys/fs/cgroup)
  umount --lazy /sys
  mount -t sysfs -o ro sysfs /sys
  if [ "$kind" = cgroup2fs ]; then
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
    mkdir /sys/fs/cgroup/test
    echo $$ >/sys/fs/cgroup/test/cgroup.procs
    return
  fi
  mount -t tmpfs tmpfs /sys/fs/cgroup
  while IFS=: read -r _ controllers _; do
    directory=/sys/fs/cgroup/${controllers#name=}
    case $controllers in
      "") mount --mkdir -t cgroup2 cgroup2 "${directory}unified" ;;
      name=*) mount --mkdir -t cgroup -o "none,$controllers" cgroup "$directory" ;;
      *) mount --mkdir -t cgroup -o "$controllers" cgroup "$directory" ;;
    esac
  done </proc/self/cgroup
}
