export LC_ALL=C LANG=C LANGUAGE=C PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
unset http_proxy https_proxy all_proxy HTTP_PROXY HTTPS_PROXY ALL_PROXY KUBECONFIG; umask 022; cd /
if command -v timeout >/dev/null; then limit() { exec timeout -k 5 "$@"; }
else limit() { shift; exec "$@"; }; fi
