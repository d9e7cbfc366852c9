original="$STATE/original"SUBJECT
if [ -e "$original" ] || [ -L "$original" ]; then
  cp -a --remove-destination "$original" SUBJECT
fi
