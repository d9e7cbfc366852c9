if command -v bash >/dev/null; then connect() { timeout 3 bash -c ": </dev/tcp/$1/$2"; }
elif command -v nc >/dev/null; then connect() { timeout 3 nc -z "$1" "$2"; }
else echo none; exit; fi
