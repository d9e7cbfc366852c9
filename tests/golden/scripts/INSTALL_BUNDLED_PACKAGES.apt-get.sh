export DEBIAN_FRONTEND=noninteractive
patiently() {
  for _ in $(seq 150); do
    ! said=$("$@" 2>&1) || return 0
    case $said in *'Could not get lock'* | *'locked by another'*) sleep 2 ;; *) break ;; esac
  done
  echo "$said" >&2; return 1
}
install() {
  set -- --no-install-recommends install "$@"
  [ "$(apt-get -s "$@" | grep ^Remv | cut -d' ' -f2)" = systemd-timesyncd ] ||
    set -- --no-remove "$@"
  patiently apt-get -qy "$@"
}
patiently dpkg --configure -a
cd FOLDER; set --
for deb in ./*.deb; do
  have=$(dpkg-query -Wf '${db:Status-Status} ${Version}' "$(dpkg-deb -f "$deb" Package)" 2>&1) || :
  case $have in installed*)
    dpkg --compare-versions "${have#* }" lt "$(dpkg-deb -f "$deb" Version)" || continue ;;
  esac
  set -- "$@" "$deb"
done
install -oDir::Etc::SourceList=/dev/null -oDir::Etc::SourceParts=- -oAPT::Sandbox::User=root "$@"
