[ "$(wc -c <DRAFT)" -eq SIZE ] || { echo 'cut short' >&2; exit 1; }
