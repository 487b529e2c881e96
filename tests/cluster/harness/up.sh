#!/bin/bash
# Start a real Kubernetes cluster (NODES kubelets, default 2) with no Docker and no registry.
#
#   host
#   `- "cluster": own net/mount/pid/uts/ipc/cgroup namespaces, NO link to the host network
#      |- etcd, apiserver, controller-manager, scheduler, CoreDNS; bridge br0 10.200.0.1/24
#      `- "nodeN": nested namespaces, 10.200.0.1N, pods 10.244.N.0/24
#         `- containerd, kubelet, kube-proxy
#
# The script re-executes itself for each level. Use:  ./up.sh; . ./env.sh; k get nodes; ./down.sh
set -euo pipefail
. "$(dirname "$0")/env.sh"
export NODES=${NODES:-2}
SELF=$HERE/up.sh
UNSHARE="unshare --net --mount --uts --ipc --cgroup --pid --fork --kill-child --mount-proc"

wait_for() { local i; for i in $(seq 900); do "$@" >/dev/null 2>&1 && return; sleep 0.1; done; echo "timed out: $*" >&2; return 1; }

# Move this shell into a child cgroup $1 BELOW its current one in every hierarchy (so any
# limit on the caller still applies), and print the directories made.
enter_cgroup() {
  local ctl path dir
  while IFS=: read -r _ ctl path; do
    ctl=${ctl#name=}; dir=/sys/fs/cgroup/${ctl:-unified}${path%/}/$1
    mkdir -p "$dir"; echo "$dir"
    # A new v1 cpuset is empty and refuses tasks until it is filled in.
    if [ "$ctl" = cpuset ]; then for f in cpus mems; do cat "$dir/../cpuset.$f" >"$dir/cpuset.$f"; done; fi
    echo $$ >"$dir/cgroup.procs"
  done <<<"$(cat /proc/self/cgroup)"
}

# First thing in each new set of namespaces: make host-global state unwritable.
seal() {
  mount -n -t tmpfs tmpfs /run           # first (mount itself writes there); hides host sockets too
  hostname "$1"; ip link set lo up
  for d in kernel vm fs; do mount --bind /proc/sys/$d /proc/sys/$d; mount -o remount,bind,ro /proc/sys/$d; done
  # Drop the inherited cgroup mounts (cAdvisor and runc would pick them from mountinfo), then
  # remount: in a cgroup namespace "/" is our own subtree.
  umount -R /sys; mount -t sysfs -o ro sysfs /sys; mount -t tmpfs tmpfs /sys/fs/cgroup
  while IFS=: read -r _ ctl _; do
    local name=${ctl#name=}; local dir=/sys/fs/cgroup/${name:-unified}; mkdir "$dir"
    case $ctl in
      "") mount -t cgroup2 cgroup2 "$dir" ;;
      name=*) mount -t cgroup -o "none,$ctl" cgroup "$dir" ;;
      *) mount -t cgroup -o "$ctl" cgroup "$dir" ;;
    esac
  done </proc/self/cgroup
  echo 1 >/proc/sys/net/ipv4/ip_forward  # per network namespace
}

# Certificate $1 with subject $2 (and SANs $3), plus a kubeconfig that uses it.
identity() {
  local p=$S/pki/$1
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 7 -keyout "$p.key" -out "$p.crt" \
    -CA "$S/pki/ca.crt" -CAkey "$S/pki/ca.key" -subj "$2" -addext basicConstraints=CA:FALSE \
    -addext extendedKeyUsage=serverAuth,clientAuth ${3:+-addext subjectAltName=$3} 2>/dev/null
  cat >"$S/$1.kubeconfig" <<E
apiVersion: v1
kind: Config
current-context: c
clusters: [{name: c, cluster: {server: "https://$API:6443", certificate-authority: $S/pki/ca.crt}}]
users: [{name: u, user: {client-certificate: $p.crt, client-key: $p.key}}]
contexts: [{name: c, context: {cluster: c, user: u, namespace: default}}]
E
}

case ${1:-host} in
host)
  [ ! -e "$S" ] || { echo "$S exists: run down.sh first" >&2; exit 1; }
  mkdir -p "$S"/{pki,log}; t0=$(date +%s%3N)
  lap() { echo "$(( $(date +%s%3N) - t0 )) ms: $*"; }
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 7 -subj /CN=test-ca \
    -addext keyUsage=keyCertSign -keyout "$S/pki/ca.key" -out "$S/pki/ca.crt" 2>/dev/null
  openssl genrsa -out "$S/pki/sa.key" 2048
  identity apiserver /O=system:masters/CN=apiserver "IP:$API,IP:10.96.0.1,DNS:kubernetes.default.svc"
  identity admin /O=system:masters/CN=admin
  identity kcm /CN=system:kube-controller-manager
  identity scheduler /CN=system:kube-scheduler
  identity proxy /CN=system:kube-proxy
  for n in $(seq "$NODES"); do identity node$n /O=system:nodes/CN=system:node:node$n "IP:10.200.0.1$n"; done
  "${PYTHON:-python3}" "$HERE/image.py" localhost/pause:test "$S/pause.tar" sleep inf
  "${PYTHON:-python3}" "$HERE/image.py" localhost/host:test "$S/host.tar" sh

  setsid "$SELF" enter-cluster </dev/null >"$S/log/cluster.log" 2>&1 &
  # The child of `unshare` is PID 1 of the cluster: killing it ends everything.
  wait_for test -e "$S/sealed"; pgrep -P "$(cat "$S/unshare.pid")" >"$S/init.pid"
  wait_for test -e "$S/api-ready"; lap apiserver ready
  wait_for k get serviceaccount default; lap controller-manager ready
  for n in $(seq "$NODES"); do wait_for k get node node$n; done
  k wait --for=condition=Ready node --all --timeout=90s >/dev/null; lap "$NODES nodes Ready"
  ;;
enter-cluster)
  enter_cgroup test-cluster >"$S/cgroups"; echo $$ >"$S/unshare.pid"
  exec $UNSHARE tini-static -- "$SELF" cluster ;;
cluster)
  seal cluster; touch "$S/sealed"; P=$S/pki
  ip link add br0 type bridge; ip addr add $API/24 dev br0; ip link set br0 up
  etcd --data-dir "$S/etcd" --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379 \
    --listen-peer-urls http://127.0.0.1:2380 >"$S/log/etcd.log" 2>&1 &
  # The audit log records only the operator's requests, so that they can be counted.
  echo '{apiVersion: audit.k8s.io/v1, kind: Policy, omitStages: [RequestReceived], rules: [{level: Metadata, userGroups: ["system:serviceaccounts:trainmaster"]}]}' | sed '1i ---' >"$S/audit.yaml"
  # --advertise-address: there is no default route to guess it from. InternalIP: node names don't resolve.
  kube-apiserver --etcd-servers http://127.0.0.1:2379 --bind-address $API --advertise-address $API \
    --service-cluster-ip-range 10.96.0.0/16 --authorization-mode Node,RBAC --client-ca-file $P/ca.crt \
    --tls-cert-file $P/apiserver.crt --tls-private-key-file $P/apiserver.key \
    --service-account-issuer https://kubernetes.default.svc --service-account-key-file $P/sa.key \
    --service-account-signing-key-file $P/sa.key --kubelet-preferred-address-types InternalIP \
    --kubelet-client-certificate $P/apiserver.crt --kubelet-client-key $P/apiserver.key \
    --kubelet-certificate-authority $P/ca.crt \
    --feature-gates MutatingAdmissionPolicy=true --runtime-config admissionregistration.k8s.io/v1beta1=true \
    --audit-policy-file "$S/audit.yaml" --audit-log-path "$S/log/audit.log" >"$S/log/apiserver.log" 2>&1 &
  wait_for kubectl get --raw /readyz; touch "$S/api-ready"
  # --root-ca-file feeds the ca.crt that pods get; the short grace period speeds up node-loss tests.
  kube-controller-manager --kubeconfig "$S/kcm.kubeconfig" --leader-elect=false --secure-port 0 \
    --use-service-account-credentials --service-account-private-key-file $P/sa.key --root-ca-file $P/ca.crt \
    --pvclaimbinder-sync-period 1s --kube-api-qps 200 --kube-api-burst 400 \
    --flex-volume-plugin-dir "$S/flex" --node-monitor-period 2s --node-monitor-grace-period 16s >"$S/log/kcm.log" 2>&1 &
  kube-scheduler --kubeconfig "$S/scheduler.kubeconfig" --leader-elect=false --secure-port 0 >"$S/log/scheduler.log" 2>&1 &
  # Real CoreDNS as a plain process. No `forward`: names outside the cluster fail at once.
  printf 'cluster.local:53 {\n bind %s\n errors\n kubernetes cluster.local {\n  kubeconfig %s c\n }\n}\n' $API "$KUBECONFIG" >"$S/Corefile"
  coredns -conf "$S/Corefile" >"$S/log/coredns.log" 2>&1 &
  for n in $(seq "$NODES"); do
    "$SELF" enter-node $n >"$S/log/node$n.log" 2>&1 &
    pid=$!; wait_for test -e "$S/node$n/sealed"
    ip link add vnode$n type veth peer name eth0 netns $pid
    ip link set vnode$n master br0 up; ip route add 10.244.$n.0/24 via 10.200.0.1$n
  done
  exec sleep infinity ;;
enter-node)
  enter_cgroup node$2 >/dev/null
  exec $UNSHARE tini-static -- "$SELF" node "$2" ;;
node)
  n=$2; D=$S/node$n; mkdir -p "$D"/{lib,log,cni}
  seal node$n
  # Several paths under /var/lib and /var/log are hard-coded, so each node gets its own.
  mount --bind "$D/lib" /var/lib; mount --bind "$D/log" /var/log
  # The kubelet insists on these values and dies if it can't set them (KubeletInUserNamespace
  # only helps in a real user namespace). Show it plain files; the host's values stay as they are.
  for kv in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
            kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    f=$D/sysctl.$(basename "${kv%=*}"); echo "${kv#*=}" >"$f"; mount --bind "$f" "/proc/sys/${kv%=*}"
  done
  mount --make-rshared /                 # new peer groups: nothing propagates to the host
  touch "$D/sealed"; wait_for ip link show eth0
  ip addr add 10.200.0.1$n/24 dev eth0; ip link set eth0 up
  ip route add default via $API          # the cluster namespace, which has no way out
  for m in $(seq "$NODES"); do [ $m = $n ] || ip route add 10.244.$m.0/24 via 10.200.0.1$m; done
  cat >"$D/cni/10-pods.conflist" <<E
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "bridge", "bridge": "cni0", "isDefaultGateway": true,
 "hairpinMode": true, "ipam": {"type": "host-local", "ranges": [[{"subnet": "10.244.$n.0/24"}]]}}]}
E
  cat >"$D/containerd.toml" <<E
version = 2
[grpc]
  address = "$D/containerd.sock"
[plugins."io.containerd.internal.v1.opt"]
  path = "/var/lib/containerd/opt"
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "localhost/pause:test"
  restrict_oom_score_adj = ${RESTRICT_OOM:-true}  # root here lacks CAP_SYS_RESOURCE
  disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".cni]
  bin_dir = "$ROOT/deb/usr/lib/cni"
  conf_dir = "$D/cni"
E
  cat >"$D/kubelet.yaml" <<E
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix://$D/containerd.sock
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
oomScoreAdj: 0
authentication: {x509: {clientCAFile: $S/pki/ca.crt}}
tlsCertFile: $S/pki/node$n.crt
tlsPrivateKeyFile: $S/pki/node$n.key
clusterDNS: [$API]
clusterDomain: cluster.local
resolvConf: ""                                # never hand the host's resolver to pods
makeIPTablesUtilChains: false
volumePluginDir: /var/lib/kubelet/volumeplugins
imageGCHighThresholdPercent: 100              # a collected image could not be pulled again
evictionHard: {memory.available: 100Mi}       # replaces the disk thresholds too
nodeLeaseDurationSeconds: 12                  # renewed every 3 s
E
  containerd --config "$D/containerd.toml" >"$S/log/containerd$n.log" 2>&1 &
  wait_for test -S "$D/containerd.sock"
  for i in pause host; do nctr $n images import "$S/$i.tar"; done
  kubelet --config "$D/kubelet.yaml" --kubeconfig "$S/node$n.kubeconfig" --node-ip 10.200.0.1$n >"$S/log/kubelet$n.log" 2>&1 &
  # conntrack-max-per-core 0: the default would write host-global conntrack sizes.
  kube-proxy --kubeconfig "$S/proxy.kubeconfig" --proxy-mode nftables --cluster-cidr 10.244.0.0/16 \
    --conntrack-max-per-core 0 --oom-score-adj 0 >"$S/log/proxy$n.log" 2>&1 &
  exec sleep infinity ;;
esac
