for folder in FOLDERS; do
  at=$folder; until [ -e "$at" ]; do at=$(dirname "$at"); done
  echo "$folder $(findmnt -nr -T "$at" -o TARGET,OPTIONS | tail -n 1) $(stat -fc '%a %S' "$at")"
done
