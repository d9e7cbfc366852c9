[ ! -e PATH ] || grep -qF -e POLICY PATH
