systemctl list-units --plain --no-legend --state active firewalld.service NetworkManager.service \
  fapolicyd.service 'nm-cloud-setup.*' | sed 's/[.].*//'
! { grep -q ^ENABLED=yes /etc/ufw/ufw.conf && command -v ufw >/dev/null; } || echo ufw
