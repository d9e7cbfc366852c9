cd FOLDER; set --
for deb in ./*.deb; do
  have=$(dpkg-query -Wf '${db:Status-Status} ${Version}' "$(dpkg-deb -f "$deb" Package)" 2>&1) || :
  case $have in installed*)
    dpkg --compare-versions "${have#* }" lt "$(dpkg-deb -f "$deb" Version)" || continue ;;
  esac
  set -- "$@" "$deb"
done
export DEBIAN_FRONTEND=noninteractive; dpkg --configure -a
apt-get -qy -oDPkg::Lock::Timeout=120 -oDir::Etc::SourceList=/dev/null -oDir::Etc::SourceParts=- \
  -oAPT::Sandbox::User=root --no-remove --no-install-recommends install "$@"
