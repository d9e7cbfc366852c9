if grep -qx '# END kubexm' SUBJECT; then
  rest=$(sed '/^# BEGIN kubexm$/,/^# END kubexm$/d' SUBJECT); printf '%s\n' "$rest" >SUBJECT
fi
