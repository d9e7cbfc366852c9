find PATH -mindepth 1 \( SPARED \) -prune -o ! -type d -exec rm -f {} +
find PATH -mindepth 1 \( SPARED \) -prune -o -type d -print0 |
  sort -rz | xargs -0r rmdir --ignore-fail-on-non-empty
