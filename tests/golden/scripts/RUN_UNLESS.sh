set +e; (set -e; eval GUARD) >/dev/null 2>&1; failed=$?; set -e
[ $failed != 0 ] || { printf MARK; exit 0; }; unset failed
SCRIPT
