. /etc/os-release; echo "$ID $VERSION_ID"
