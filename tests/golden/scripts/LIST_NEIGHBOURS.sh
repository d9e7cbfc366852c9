neighbours=NEIGHBOURS
ends=ENDS
{
  ip -4 neigh show dev vxlan.kubexm nud permanent | unwanted "$neighbours" | sed 's/^/neigh del /'
  echo "$neighbours" | sed '/./!d; s/^/neigh replace /'
} | sed 's/$/ dev vxlan.kubexm/' | ip -force -batch -
{
  bridge fdb show dev vxlan.kubexm | unwanted "$ends" | sed 's/^/fdb del /'
  echo "$ends" | sed '/./!d; s/^/fdb replace /'
} | sed 's/$/ dev vxlan.kubexm/' | bridge -force -batch -
