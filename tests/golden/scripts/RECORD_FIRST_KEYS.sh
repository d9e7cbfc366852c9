if [ -z "$(container_of POD)" ] || ! IS_USED; then
  RECORD
fi
