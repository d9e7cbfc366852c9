{ exec 9>>PATH; seen=$(stat -c %y PATH); tries=0
until flock -w 1 9; do
  tries=$((tries + 1))
  if [ $tries -gt PATIENCE ] || [ "$(stat -c %y PATH)" != "$seen" ]; then
    cat PATH; echo '[kubexm:busy]'; exit
  fi
done
if HELD_BEFORE && [ -s PATH ] && [ "$(cat PATH)" != HOLDER ]; then
  cat PATH; echo '[kubexm:lost]'; exit
fi
printf '%s\n' HOLDER >PATH; echo '[kubexm:locked]'
while (limit LEASE sh -c 'read beat') 9>&-; do touch PATH; done; exit; }
