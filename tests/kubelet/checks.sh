# shellcheck shell=bash disable=SC2154
# What the scenarios look at: Services, one long stream, and the node's kernel.

system() { kubectl --namespace kube-system "$@"; }

rolled_out() { system rollout status --timeout=180s "daemonset/$1" >/dev/null; }

# Whether the label selector $2 finds $1 pods, terminating ones included.
has_pods() { [ "$(system get pods --selector "$2" --output name | wc -l)" = "$1" ]; }

# Sends a word to the socat address $1, from the node or through the command that follows, and expects it back. The
# pause lets the proxy accept the connection while it is still empty.
echoes() { [ "$( (sleep 0.5 && echo hello) | timeout 10 "${@:2}" socat -t 1 - "$1")" = hello ]; }

is_unserved() { ! echoes TCP:10.96.0.7:7,connect-timeout=1; }

in_pod=(kubectl exec --stdin --quiet)

expect_services() {
  eventually echoes TCP:10.96.0.7:7
  echoes "TCP:$node_ip:30007" || fail "the node port does not answer"
  echoes TCP:10.96.0.7:7 "${in_pod[@]}" client -- || fail "a pod does not reach the cluster IP over TCP"
  echoes UDP:10.96.0.7:7 "${in_pod[@]}" client -- || fail "a pod does not reach the cluster IP over UDP"
  echoes TCP:10.96.0.7:7 "${in_pod[@]}" echo -- || fail "a pod does not reach itself"
  step "the Service answers the node and a pod, over TCP and UDP, on its node port, and its own backend"
}

# The kubelet's network plugin knows nothing of NetworkPolicy, so only the proxy can keep the client out.
expect_network_policy() {
  kubectl apply --filename "$here/network-policy.yaml" >/dev/null
  eventually keeps_client_out
  echoes TCP:10.96.0.7:7 || fail "the policy keeps out the pod's own node"
  kubectl delete --filename "$here/network-policy.yaml" >/dev/null
  eventually echoes TCP:10.96.0.7:7 "${in_pod[@]}" client --
  step "a NetworkPolicy kept the client pod out until it was deleted"
}

keeps_client_out() { ! echoes TCP:10.96.0.7:7 "${in_pod[@]}" client -- 2>/dev/null; }

# One connection from the client pod that echoes random bytes until `expect_whole_stream`, or for ten minutes.
open_stream() {
  kubectl exec client -- rm -f /tmp/sent /tmp/received /tmp/stop
  kubectl exec client -- timeout 600 sh -c '
    until [ -e /tmp/stop ]; do head -c 100000 /dev/urandom; sleep 0.05; done |
      tee /tmp/sent | socat -t 30 - TCP:10.96.0.7:7 >/tmp/received' &
  stream=$!
  eventually kubectl exec client -- test -s /tmp/received
}

expect_whole_stream() {
  kill -0 "$stream" 2>/dev/null || fail "the stream ended early"
  kubectl exec client -- touch /tmp/stop
  wait "$stream" || fail "the stream broke"
  kubectl exec client -- cmp /tmp/sent /tmp/received || fail "the stream came back changed"
  step "one connection stayed open throughout and echoed $(kubectl exec client -- stat -c %s /tmp/received) bytes, all intact"
}

# Everything that a proxy may leave behind. Empty built-in chains are left out: iptables makes them and can't remove them.
node_state() {
  local family flavour
  nft list tables | grep -vE ' (filter|nat|mangle|raw)$' || true
  for flavour in {iptables,ip6tables}-{legacy,nft}; do
    "$flavour-save" 2>/dev/null | grep -E '^(-A|:\S+ - )' | sed "s/ \[.*\]$//; s/^/$flavour /" || true
  done
  for family in -4 -6; do
    ip "$family" rule
    ip "$family" route show table all | grep -v 'proto kernel' || true
  done
  ss --no-header --listening --tcp --udp --numeric --processes | grep -E 'kube-(splice|proxy)' || true
  find /run -path '/run/kube-splice/*' -type s
}

note_node_state() { node_state >/run/node-state; }

expect_clean_node() {
  node_state | diff /run/node-state - || fail "the node is not as it was"
  step "the node's rules, routes and sockets are as they were"
}

a_container_has_failed() { [[ $(system get pods --output 'jsonpath={..restartCount}') = *[1-9]* ]]; }
