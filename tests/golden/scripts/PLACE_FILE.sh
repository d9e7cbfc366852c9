draft=DRAFT; jot_file PATH; umask 077; trap 'rm -f "$draft"' EXIT
FILL
chmod MODE "$draft"; sync "$STATE/ledger" "$draft"
mv -fT "$draft" PATH; trap - EXIT
