for job in STATE/jobs/*.lock; do
  [ ! -e "$job" ] || flock -w PATIENCE "$job" true || { echo yes; break; }
done
