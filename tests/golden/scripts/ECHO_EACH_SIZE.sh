exchange='exec 3<>"/dev/tcp/$0/$1" || exit; head -c $2 /dev/zero >&3 & head -c $2 <&3 | wc -c'
for size in SIZES; do
  came=$(ENTER timeout 3 bash -c "$exchange" ADDRESS PORT "$size" 2>/dev/null) || :
  [ "$came" = "$size" ] || { echo "$size"; break; }
done
