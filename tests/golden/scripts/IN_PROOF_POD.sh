pid=$(cat "$(container_of POD)/init.pid")
in_pod() { nsenter -t "$pid" -n "$@"; }
SCRIPT
