[ -n "$(container_of POD)" ]
