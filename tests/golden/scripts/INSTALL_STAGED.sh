for name in NAMES; do
  [ -e FOLDER/"$name" ] || continue
  own_file /usr/local/bin/"$name"; mv FOLDER/"$name" /usr/local/bin
done
