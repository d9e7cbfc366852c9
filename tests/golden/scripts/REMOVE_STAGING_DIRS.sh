rm -rf /usr/local/bin/.kubexm-*
