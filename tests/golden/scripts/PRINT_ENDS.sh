size=SIZE
if [ "$(wc -c <PATH)" -le "$size" ]; then cat PATH
else
  head -c $((size / 8)) PATH | sed '$d'; echo '[...]'
  tail -c $((size * 7 / 8 - 8)) PATH | sed 1d
fi
