ours() {
  find PATH -mindepth 1 \( UNENTERED \) -prune -o ! \( SPARED \) "$@"
}
ours ! -type d -exec rm -f {} +
ours -type d -print0 | sort -rz | xargs -0r rmdir --ignore-fail-on-non-empty
