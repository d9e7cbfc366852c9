umask 077; folder=$(mktemp -d /usr/local/bin/.kubexm-XXXXXX); trap 'rm -rf "$folder"' EXIT
cd "$folder"; cat >etcdctl; chmod 700 etcdctl
WRITE_FILES
./etcdctl OPTIONS --dial-timeout 5s get PREFIX --prefix --keys-only --limit 1
