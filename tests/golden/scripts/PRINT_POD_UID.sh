grep -so 'cri.sandbox-uid":"[0-9a-f]*' "$(container_of POD)/config.json" | cut -d'"' -f3
