names=$(LIST)
for name in $names; do DELETE "$name"; done
