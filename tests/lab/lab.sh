#!/bin/bash
# lab.sh DIR SCENARIO -- COMMAND...
#
# Builds a small cluster out of Linux namespaces, runs COMMAND on its first host, removes the
# cluster, and exits with COMMAND's status (125: the lab itself failed).
#
# Every host has its own network, hostname, /dev/shm, $TMPDIR and a real sshd; other files and
# the process table are shared. Every bridge sits in a namespace of its own. Nothing links to the
# caller's network and there is no default route, so no packet can leave. The whole lab lives in
# one PID namespace: ending its first process, by pid, ends everything in it.
#
# COMMAND gets DIR/bin first on PATH (an `ssh` that uses the lab's key and config), a hostfile at
# DIR/hosts, and $LAB_DIR, $LAB_HOSTS (names) and $LAB_HOSTFILE. Programs put in DIR/bin (all
# hosts) or DIR/host/NAME/bin (one host), such as a fake nvidia-smi, are on that host's PATH and
# are kept between runs. DIR/lib is every host's LD_LIBRARY_PATH, for a double of a driver
# library. sshd logs are in DIR/log. `lab-admin PLACE COMMAND` runs a shell command with the lab's
# privileges, to inject a fault; PLACE is a host, or a switch (sw-mgmt, sw-data).
#
# Scenarios (eno1 = 198.18.0.0/24, data = 198.18.3.0/24; host i of node1..nodeN is .(10+i)):
#   plain     eno1 only
#   deadhost  as plain; the last host answers ARP and drops everything else (needs nft)
#   mtu       eno1 + data0 at MTU 9000; the last host's switch port is at 1500
#   slow      eno1 + data0; the last host's data link is shaped to $LAB_RATE both ways
#   names     eno1 + a data NIC with a different name on each host
#   seed      sniper slark clinkz mirana: eno1, custom-L (data), a wg0 (198.18.8.0/24) that loses
#             every packet, docker0 = 172.17.0.1 everywhere; slark also has enp1s0f0 in the data
#             subnet and a container bridge. The hostfile lists data addresses with max-slots=1.
#
# Settings: LAB_N (hosts, default 4, at most 240; seed is always 4), LAB_RATE (100mbit),
#   LAB_TIMEOUT (seconds for COMMAND, 600, or 0 for no limit; status 124),
#   LAB_KEX (curve25519-sha256, which is cheap), LAB_SSHD (path of an sshd), LAB_CACHE (where to
#   unpack one; default DIR/cache).
# Needs bash, iproute2, util-linux >= 2.38 and the OpenSSH client. Without an installed sshd,
# Debian 12's openssh-server is unpacked, not installed. Runs as root, or as any user where
# unprivileged user namespaces are allowed. ~/.ssh and /etc/ssh are neither used nor changed.
set -euo pipefail
die() { echo "lab.sh: $*" >&2; exit 125; }
trap 'die "set-up failed at line $LINENO"' ERR
set -E

# ---- Outside: keys, configs, and the namespaces that hold everything else ----
if [[ ${1-} != --inside ]]; then
    [[ $# -ge 4 && $3 == -- ]] || die "usage: lab.sh DIR SCENARIO -- COMMAND..."
    case $2 in plain | seed | deadhost | mtu | slow | names) ;; *) die "unknown scenario: $2" ;; esac
    export LAB_N=${LAB_N:-4} LAB_UID=$EUID LAB_GID LAB_DIR LAB_SSHD LAB_LIBS= LAB_PATH=$PATH
    [[ $LAB_N =~ ^[1-9][0-9]{0,2}$ ]] && ((LAB_N <= 240)) || die "LAB_N must be 1..240"
    LAB_GID=$(id -g)
    LAB_DIR=$(realpath -m "$1")
    [[ $LAB_DIR =~ ^[[:alnum:]_./+-]+$ ]] || die "DIR may hold only letters, digits and _./+-"
    PATH=$PATH:/usr/sbin:/sbin
    for tool in ip tc unshare nsenter setpriv flock ssh-keygen; do
        command -v $tool >/dev/null || die "$tool is not installed"
    done
    [[ $2 != deadhost ]] || command -v nft >/dev/null || die "deadhost needs nft (nftables)"
    D=$LAB_DIR
    mkdir -p "$D"/{bin,etc,home,lib,log}
    exec 9>"$D/etc/lock"
    flock -n 9 || die "another lab is running in $D"

    LAB_SSHD=${LAB_SSHD:-$(command -v sshd || true)}
    if [[ -z $LAB_SSHD ]]; then
        cache=$(realpath -m "${LAB_CACHE:-$D/cache}")
        mkdir -p "$cache"
        exec 8>"$cache/lock" && flock 8 # labs that start together may share the cache
        if [[ ! -x $cache/usr/sbin/sshd ]]; then
            (cd "$cache" && apt-get download -qq openssh-server libwrap0 &&
                for deb in *.deb; do dpkg -x "$deb" .; done) >"$D/log/unpack" 2>&1 ||
                die "no sshd, and unpacking one failed (apt-get update?): see $D/log/unpack"
        fi
        exec 8>&-
        LAB_SSHD=$cache/usr/sbin/sshd LAB_LIBS=$cache/usr/lib/$(uname -m)-linux-gnu
    fi

    for key in id hostkey; do
        [[ -f $D/etc/$key ]] || ssh-keygen -q -t ed25519 -N '' -C lab -f "$D/etc/$key"
    done
    echo "* $(<"$D/etc/hostkey.pub")" >"$D/etc/known_hosts"
    cat >"$D/etc/ssh_config" <<END
IdentityFile $D/etc/id
IdentitiesOnly yes
IdentityAgent none
UserKnownHostsFile $D/etc/known_hosts
GlobalKnownHostsFile /dev/null
StrictHostKeyChecking yes
UpdateHostKeys no
KexAlgorithms ${LAB_KEX:-curve25519-sha256}
END
    cat >"$D/etc/sshd_config" <<END
HostKey $D/etc/hostkey
AuthorizedKeysFile $D/etc/id.pub
AuthenticationMethods publickey
StrictModes no
UsePAM no
UseDNS no
PidFile none
MaxStartups 256
END
    ssh=$(PATH=/usr/bin:/bin:/usr/local/bin command -v ssh) || die "ssh is not installed"
    printf '#!/bin/sh\nexec %s -F %s "$@"\n' "$ssh" "$D/etc/ssh_config" >"$D/bin/ssh"
    chmod +x "$D/bin/ssh"

    userns=()
    ((EUID == 0)) || userns=(--user --map-root-user)
    # If this script is killed outright, pdeathsig and --kill-child pass the SIGKILL down.
    setpriv --pdeathsig KILL unshare "${userns[@]}" --net --mount --uts --ipc --pid --fork \
        --mount-proc --kill-child bash "${BASH_SOURCE[0]}" --inside "$2" "${@:4}" <&0 9>&- &
    lab=$!
    stop() { # end the lab by pid, then wait until its first process (the last to go) is gone
        local first i
        read -r first _ <"/proc/$lab/task/$lab/children" || true
        kill -KILL $lab || true
        wait $lab || true
        for ((i = 0; i < 100; i++)); do
            [[ ${first-} ]] && grep -q '^State:.[^Z]' "/proc/$first/status" || break
            sleep 0.05
        done
        exit "$1"
    } 2>/dev/null
    trap 'stop 129' HUP; trap 'stop 130' INT; trap 'stop 143' TERM
    status=0
    wait $lab || status=$?
    exit $status
fi

# ---- Inside: process 1 of the lab ----
(($$ == 1)) || die "--inside is internal"
scenario=$2 D=$LAB_DIR
shift 2
names=()
for ((i = 1; i <= LAB_N; i++)); do names+=("node$i"); done
[[ $scenario != seed ]] || names=(sniper slark clinkz mirana)
first=${names[0]} last=${names[-1]}

mount -t tmpfs -o mode=755 lab /run
mkdir -p /run/{netns,sshd,tmp,lab}
user=root
((LAB_UID == 0)) || user=lab
{
    echo "$user:x:$LAB_UID:$LAB_GID::$D/home:/bin/bash"
    echo "sshd:x:65533:65533::/run/sshd:/usr/sbin/nologin"
} >/run/lab/passwd
printf '%s: files\n' passwd group hosts services protocols >/run/lab/nsswitch.conf
echo "127.0.0.1 localhost" >/run/lab/hosts
for file in passwd nsswitch.conf hosts; do mount --bind /run/lab/$file /etc/$file; done

# Link commands are queued per namespace and run in one batch each, switches first.
queue() { local ns=$1; shift; printf '%s\n' "$@" >>"/run/lab/$ns.ip"; }
switches=()
switch() { switches+=("$1"); ip netns add "$1"; queue "$1" "link add br0 up type bridge"; }
nic() { # nic HOST NAME ADDRESS SWITCH [MTU]; the switch port is p<last byte of ADDRESS>
    local port=p${3##*.} mtu=${5:-1500}
    queue "$4" "link add $port mtu $mtu type veth peer name $2 mtu $mtu netns $1" \
        "link set $port master br0 up"
    queue "$1" "addr add $3/24 dev $2" "link set $2 up"
}
switch sw-mgmt
case $scenario in plain | deadhost) ;; *) switch sw-data ;; esac
[[ $scenario != seed ]] || switch sw-void
seed_data=(9 11 12 14) nic_names=(ens1f0 enp65s0 eth1 eth10)
: >"$D/hosts"
for i in "${!names[@]}"; do
    host=${names[i]} n=$((11 + i)) line="${names[i]} slots=1"
    ip netns add "$host"
    queue "$host" "link set lo up"
    nic "$host" eno1 198.18.0.$n sw-mgmt
    echo "198.18.0.$n $host" >>/run/lab/hosts
    case $scenario in
    slow) nic "$host" data0 198.18.3.$n sw-data ;;
    names) nic "$host" "${nic_names[i]:-enp${i}s0f1}" 198.18.3.$n sw-data ;;
    mtu)
        nic "$host" data0 198.18.3.$n sw-data 9000
        # Offloaded TCP segments skip the MTU check on veth and bridges, so send plain frames.
        queue "$host" "link set data0 gso_max_segs 1"
        [[ $host != "$last" ]] || queue sw-data "link set p$n mtu 1500"
        ;;
    seed)
        if [[ $host == slark ]]; then
            nic "$host" enp1s0f0 198.18.3.10 sw-data
            queue "$host" "link add br-b0a3a0b6e709 up type bridge" \
                "addr add 198.19.65.1/24 dev br-b0a3a0b6e709"
            queue sw-void "link add c0 up type veth peer name vethd11e498 netns $host"
            queue "$host" "link set vethd11e498 master br-b0a3a0b6e709 up"
        fi
        nic "$host" custom-L 198.18.3.${seed_data[i]} sw-data
        # No ARP and an unplugged far end: packets vanish without an error, as in a dead tunnel.
        nic "$host" wg0 198.18.8.$((104 + i)) sw-void 1420
        queue sw-void "link set p$((104 + i)) nomaster"
        queue "$host" "link set wg0 arp off" "link add docker0 up type bridge" \
            "addr add 172.17.0.1/16 dev docker0"
        line="198.18.3.${seed_data[i]} max-slots=1"
        ;;
    esac
    echo "$line" >>"$D/hosts"
done
for ns in "${switches[@]}" "${names[@]}"; do ip -n "$ns" -batch "/run/lab/$ns.ip"; done

case $scenario in
deadhost)
    ip netns exec "$last" nft 'add table inet lab
        add chain inet lab in { type filter hook input priority 0; policy drop; }'
    ;;
slow)
    tbf=(root tbf rate "${LAB_RATE:-100mbit}" burst 128k latency 50ms)
    tc -n "$last" qdisc add dev data0 "${tbf[@]}"
    tc -n sw-data qdisc add dev p$((10 + LAB_N)) "${tbf[@]}"
    ;;
esac

# sshd cannot drop privileges where only one uid is mapped, so it goes back to the caller's uid.
as_user=()
((LAB_UID == 0)) || as_user=(unshare --user --map-user="$LAB_UID" --map-group="$LAB_GID")
pids=()
for host in "${names[@]}"; do
    mkdir -p "$D/host/$host/bin"
    : >"$D/log/$host"
    LD_LIBRARY_PATH=$LAB_LIBS ip netns exec "$host" unshare --uts --ipc sh -ec '
        echo 0 >/proc/sys/net/ipv4/ip_unprivileged_port_start
        hostname "$0"; mount -t tmpfs shm /dev/shm; mount -t tmpfs tmp /run/tmp; exec "$@"' \
        "$host" "${as_user[@]}" "$LAB_SSHD" -D -e -f "$D/etc/sshd_config" \
        -o "SetEnv=TMPDIR=/run/tmp LD_LIBRARY_PATH=$D/lib PATH=$D/bin:$D/host/$host/bin:/usr/local/bin:/usr/bin:/bin" \
        </dev/null >>"$D/log/$host" 2>&1 &
    pids+=($!)
done
deadline=$((SECONDS + 30))
for i in "${!names[@]}"; do
    until [[ $(<"$D/log/${names[i]}") == *"listening on 0.0.0.0"* ]]; do
        kill -0 "${pids[i]}" 2>/dev/null && ((SECONDS < deadline)) ||
            die "sshd did not start on ${names[i]}: $(<"$D/log/${names[i]}")"
        sleep 0.02
    done
done
# The kernel can take a second to notice that a new link has a carrier.
for ns in "${switches[@]}" "${names[@]}"; do
    while [[ $(ip -n "$ns" -brief link show type veth) == *DOWN* ]]; do
        ((SECONDS < deadline)) || die "a link stayed down in $ns"
        sleep 0.05
    done
done

# COMMAND may be unprivileged, so this process makes changes on its behalf.
declare -A pid_of
for i in "${!names[@]}"; do pid_of[${names[i]}]=${pids[i]}; done
mkfifo /run/lab/{request,status}
while read -r place command </run/lab/request; do
    enter=(ip netns exec "$place")
    [[ -z ${pid_of[$place]-} ]] || enter=(nsenter --target "${pid_of[$place]}" --net --uts --mount)
    result=0
    "${enter[@]}" sh -ec "$command" </dev/null >&2 || result=$?
    echo $result >/run/lab/status
done &
printf '%s\n' '#!/bin/sh' 'printf "%s\n" "$*" >/run/lab/request' 'exit "$(cat /run/lab/status)"' \
    >"$D/bin/lab-admin"
chmod +x "$D/bin/lab-admin"

status=0
nsenter --target "${pids[0]}" --net --uts --ipc --mount --wdns="$PWD" "${as_user[@]}" \
    timeout --foreground --kill-after=5 "${LAB_TIMEOUT:-600}" \
    env -u LAB_UID -u LAB_GID -u LAB_LIBS -u LAB_PATH -u LAB_SSHD -u SSH_AUTH_SOCK \
    PATH="$D/bin:$D/host/$first/bin:$LAB_PATH" HOME="$D/home" TMPDIR=/run/tmp LD_LIBRARY_PATH="$D/lib" \
    LAB_HOSTS="${names[*]}" LAB_HOSTFILE="$D/hosts" "$@" || status=$?
exit $status
