for p in NAMES; do ! command -v "$p" >/dev/null || echo "$p"; done
