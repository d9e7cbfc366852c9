setsid timeout SECONDS systemd-socket-activate -a SOCKETS true >/dev/null 2>&1 &
until IS_LISTENING; do kill -0 $!; sleep 0.02; done; echo $!
