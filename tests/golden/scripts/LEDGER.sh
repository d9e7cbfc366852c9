noted() { grep -qsxF -e "$1" "$STATE/ledger"; }
jot() {
  [ -d "$STATE" ] || { mkdir -p "$STATE"; chmod 700 "$STATE"; }
  printf '%s\n' "$1" >>"$STATE/ledger"
}
note() { noted "$1" || { jot "$1"; sync "$STATE/ledger"; }; }
own_folder() { [ -d "${1:-/}" ] || { own_folder "${1%/*}"; note "folder $1"; mkdir -p "$1"; }; }
own_file() { jot_file "$1"; sync "$STATE/ledger"; }
jot_file() {
  [ ! -d "$1" ] || { echo "$1 is a folder; move it out of the way" >&2; return 1; }
  own_folder "${1%/*}"
  if grep -qsxF -e "file $1" -e "replaced $1" "$STATE/ledger"; then :
  elif [ -e "$1" ] || [ -L "$1" ]; then
    note "folder $STATE"; mkdir -p "$STATE/original${1%/*}"; cp -a "$1" "$STATE/original$1"
    note "replaced $1"
  else jot "file $1"; fi
}
