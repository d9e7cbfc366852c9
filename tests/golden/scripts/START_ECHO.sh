for tool in bash getent nsenter systemd-socket-activate unshare; do
  command -v $tool >/dev/null || { echo "the proof needs $tool; install it" >&2; exit 1; }
done
listens() { grep -qs :HEX_PORT' [0-9A-F]*:0000 0A ' /proc/"$pid"/net/tcp /proc/"$pid"/net/tcp6; }
if ! listens; then
  setsid nsenter -t "$pid" -n -p -S 65534 -G 65534 \
    systemd-socket-activate -l 0.0.0.0:PORT -a --inetd "$(command -v cat)" >/dev/null 2>&1 &
fi
until listens; do kill -0 $!; sleep 0.02; done
in_pod ip -o link show eth0 | grep -o 'mtu [0-9]*'
